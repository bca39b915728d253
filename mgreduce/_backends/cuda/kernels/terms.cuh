// Binds accumulators to an expression's nodes, and composes several accumulators into one.
#pragma once

#include "expression.cuh"

namespace mgreduce {

// One accumulator, fed with node `Source` wherever node `Valid` is true. `Partner` is the second
// value of a pair. All but `Source` may be -1.
template <class AccumulatorType, int Source, int Partner, int Valid, int Weight>
struct Term {
  using Accumulator = AccumulatorType;

  // All that an accumulator sees of memory.
  template <class Nodes>
  struct Batch {
    using Value = typename Nodes::template Value<Source>;
    static constexpr int size = Nodes::size;
    static constexpr bool weighted = Weight >= 0;

    const Nodes& nodes;

    MG_INLINE Value value(int i) const { return nodes.template node<Source>(i); }
    MG_INLINE auto partner(int i) const {
      return nodes.template node<(Partner < 0 ? Source : Partner)>(i);
    }
    MG_INLINE auto weight(int i) const {
      if constexpr (weighted) {
        return widen(nodes.template node<Weight>(i));
      } else {
        return 1.0;
      }
    }
    MG_INLINE bool valid(int i) const {
      if constexpr (Valid >= 0) {
        return nodes.elements.present(i) & nodes.template node<Valid>(i);
      } else {
        return nodes.elements.present(i);
      }
    }
    MG_INLINE i64 index(int i) const { return nodes.elements.index(i); }
    MG_INLINE bool ascending() const { return nodes.elements.ascending(); }
  };
};

// A state of all zero bytes is every accumulator's identity.
template <class... Accumulators>
using State = Tuple<Accumulators...>;

template <class... Accumulators>
MG_INLINE void merge(State<Accumulators...>& state, const State<Accumulators...>& other) {
  static_for<sizeof...(Accumulators)>([&](auto term) {
    constexpr int t = decltype(term)::value;
    get<t>(state).merge(get<t>(other));
  });
}

// Folds data into a state.
template <class ExpressionType, class... Terms>
struct Fold {
  using StateType = State<typename Terms::Accumulator...>;

  ExpressionType expression;

  template <class Elements>
  MG_INLINE auto evaluate(const Elements& elements) const {
    return typename ExpressionType::template Evaluated<Elements>(elements, expression);
  }

  template <class Elements>
  MG_INLINE void add(StateType& state, const Elements& elements) const {
    add_nodes(state, evaluate(elements));
  }

  template <class Nodes>
  static MG_INLINE void add_nodes(StateType& state, const Nodes& nodes) {
    static_for<sizeof...(Terms)>([&](auto term) {
      constexpr int t = decltype(term)::value;
      get<t>(state).add(typename Nth<t, Terms...>::template Batch<Nodes>{nodes});
    });
  }
};

// Folds partials into a state, so that the same kernels also merge and finalize.
template <class Stored>
struct alignas(8) Refold {
  using StateType = Stored;

  template <class Elements>
  static MG_INLINE void add(StateType& state, const Elements& elements) {
    // A missing element was loaded as zero bytes: the identity.
#pragma unroll
    for (int i = 0; i < Elements::size; ++i) merge(state, elements.template operand<0>(i));
  }
};

// One result: a formula over some of the terms, rounded once.
template <class Formula, class ResultType, int... Terms>
struct alignas(8) Output {
  using Result = ResultType;

  Formula formula;  // with its parameters, so that a new ddof compiles nothing

  template <class StateType>
  MG_INLINE Result finalize(const StateType& state) const {
    return with_canonical_nan(convert<Result>(formula.apply(get<Terms>(state)...)));
  }
};

}  // namespace mgreduce
