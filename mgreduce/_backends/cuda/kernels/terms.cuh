// Binds accumulators to an expression's nodes, and composes several accumulators into one.
#pragma once

#include "expression.cuh"
#include "subtotal.cuh"

namespace mgreduce {

// Whether the loader has quicker ways than asking each element if it is present.
template <class Nodes, class = void>
constexpr bool knows_absent = false;
template <class Nodes>
constexpr bool knows_absent<Nodes, decltype(void(static_cast<Nodes*>(nullptr)->elements.count()))> =
    true;

// One accumulator, fed with node `Source` wherever node `Valid` is true. `Partner` is the second
// value of a pair. All but `Source` may be -1.
template <class AccumulatorType, int Source, int Partner, int Valid, int Weight>
struct Term {
  using Accumulator = AccumulatorType;

  template <class ExpressionType>
  using Running = Either<Weight >= 0, Itself<Accumulator>,
                         Subtotal<Accumulator, typename ExpressionType::template Type<Source>>>;

  // All that an accumulator sees of memory.
  template <class Nodes, bool First = false>
  struct Batch {
    using Value = typename Nodes::template Value<Source>;
    static constexpr int size = Nodes::size;
    static constexpr bool weighted = Weight >= 0;
    static constexpr bool is_first = First;  // whether the state is known to be the identity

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
    template <class As = Value>
    MG_INLINE As value_or(int i, Value fallback) const {
      if constexpr (Valid < 0 && knows_absent<Nodes>) {
        using Fed = typename Nodes::template Node<Source>;
        if constexpr (is_load<Fed>) {
          return nodes.elements.template operand_or<Fed::operand, As>(i, fallback);
        }
      }
      return valid(i) ? value(i) : fallback;
    }
    MG_INLINE int count() const {
      if constexpr (Valid < 0 && knows_absent<Nodes>) return nodes.elements.count();
      int count = 0;
#pragma unroll
      for (int i = 0; i < size; ++i) count += valid(i);
      return count;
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
  using Settled = StateType;
  static constexpr bool adds_once = false;

  ExpressionType expression;

  static MG_INLINE Settled settled(const StateType& state) { return state; }

  template <class Elements>
  MG_INLINE auto evaluate(const Elements& elements) const {
    return typename ExpressionType::template Evaluated<Elements>(elements, expression);
  }

  template <class Elements>
  MG_INLINE void add(StateType& state, const Elements& elements) const {
    add_nodes(state, evaluate(elements));
  }

  template <bool First = false, class States, class Nodes>
  static MG_INLINE void add_nodes(States& state, const Nodes& nodes) {
    static_for<sizeof...(Terms)>([&](auto term) {
      constexpr int t = decltype(term)::value;
      get<t>(state).add(typename Nth<t, Terms...>::template Batch<Nodes, First>{nodes});
    });
  }
};

// A fold for states that get only one batch.
template <class ExpressionType, class... Terms>
struct FoldOnce : Fold<ExpressionType, Terms...> {
  static constexpr bool adds_once = true;

  template <class States, class Elements>
  MG_INLINE void add(States& state, const Elements& elements) const {
    this->template add_nodes<true>(state, this->evaluate(elements));
  }
};

// A fold for states that get no more values than a subtotal takes.
template <class ExpressionType, class... Terms>
struct FoldSubtotals : Fold<ExpressionType, Terms...> {
  using StateType = Tuple<typename Terms::template Running<ExpressionType>...>;
  using Settled = State<typename Terms::Accumulator...>;

  template <class Elements>
  MG_INLINE void add(StateType& state, const Elements& elements) const {
    this->add_nodes(state, this->evaluate(elements));
  }

  static MG_INLINE Settled settled(const StateType& subtotals) {
    Settled state;
    static_for<sizeof...(Terms)>([&](auto term) {
      constexpr int t = decltype(term)::value;
      get<t>(state) = get<t>(subtotals).settled();
    });
    return state;
  }
};

// Folds partials into a state, so that the same kernels also merge and finalize.
template <class Stored>
struct alignas(8) Refold {
  using StateType = Stored;
  using Settled = Stored;
  static constexpr bool adds_once = false;

  static MG_INLINE Settled settled(const StateType& state) { return state; }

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
