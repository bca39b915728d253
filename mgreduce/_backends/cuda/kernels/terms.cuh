// Binds accumulators to operands, and composes several accumulators into one.
#pragma once

#include "numbers.cuh"

namespace mgreduce {

// Filters say which elements count.
template <int Operand, bool Wanted>
struct Flagged {
  template <class Elements>
  static MG_INLINE bool passes(const Elements& elements, int i) {
    return convert<bool>(elements.template operand<Operand>(i)) == Wanted;
  }
};

template <int Operand>
struct NotNan {
  template <class Elements>
  static MG_INLINE bool passes(const Elements& elements, int i) {
    return !is_nan(elements.template operand<Operand>(i));
  }
};

// One accumulator, fed with operand `Source` as `Cast` wherever the filters pass. `Centre` is an
// operand to subtract and `Weight` one to weigh by, or -1.
template <class AccumulatorType, int Source, class Cast, int Centre, int Weight, class... Filters>
struct Term {
  using Accumulator = AccumulatorType;

  // All that an accumulator sees of memory.
  template <class Elements>
  struct Batch {
    using Value = Cast;
    static constexpr int size = Elements::size;
    static constexpr bool weighted = Weight >= 0;

    const Elements& elements;

    MG_INLINE Value value(int i) const {
      const Value own = convert<Value>(elements.template operand<Source>(i));
      if constexpr (Centre >= 0) {
        return own - convert<Value>(elements.template operand<Centre>(i));
      } else {
        return own;
      }
    }
    MG_INLINE auto weight(int i) const {
      if constexpr (weighted) {
        return widen(elements.template operand<Weight>(i));
      } else {
        return 1.0;
      }
    }
    MG_INLINE bool valid(int i) const {
      return (elements.present(i) & ... & Filters::passes(elements, i));
    }
    MG_INLINE i64 index(int i) const { return elements.index(i); }
    MG_INLINE bool ascending() const { return elements.ascending(); }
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
template <class... Terms>
struct Fold {
  using StateType = State<typename Terms::Accumulator...>;

  template <class Elements>
  static MG_INLINE void add(StateType& state, const Elements& elements) {
    static_for<sizeof...(Terms)>([&](auto term) {
      constexpr int t = decltype(term)::value;
      get<t>(state).add(typename Nth<t, Terms...>::template Batch<Elements>{elements});
    });
  }
};

// Folds partials into a state, so that the same kernels also merge and finalize.
template <class Stored>
struct Refold {
  using StateType = Stored;

  template <class Elements>
  static MG_INLINE void add(StateType& state, const Elements& elements) {
    // A missing element was loaded as zero bytes: the identity.
#pragma unroll
    for (int i = 0; i < Elements::size; ++i) merge(state, elements.template operand<0>(i));
  }
};

}  // namespace mgreduce
