// A subtotal stands in for an accumulator over at most 2^15 values, or 2^12 for moments that round.
// It takes fewer registers and instructions, and `settled()` gives the accumulator's state. Weights
// have no subtotals.
#pragma once

#include "numbers.cuh"

namespace mgreduce {

template <class T>
constexpr bool is_short_integer = sizeof(T) <= 2 && !is_float<T>;

template <class Accumulator>
struct Itself {
  Accumulator state;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    state.add(batch);
  }

  MG_INLINE Accumulator settled() const { return state; }
};

// An accumulator's header specialises this if it has a better one.
template <class Accumulator, class Value>
struct Subtotal : Itself<Accumulator> {};

template <class SubtotalType, class Batch>
MG_INLINE auto state_of(const Batch& batch) {
  SubtotalType subtotal{};
  subtotal.add(batch);
  return subtotal.settled();
}

// A short integer as a whole word, which a loader can give in one step.
template <class Batch>
MG_INLINE auto integer_or(const Batch& batch, int i, typename Batch::Value fallback) {
  using Value = typename Batch::Value;
  return batch.template value_or<Either<is_short_integer<Value>, i32, Value>>(i, fallback);
}

// The exact sums of short integers and of their squares.
template <class Value>
struct IntegerSums {
  using Squares = Either<sizeof(Value) == 1, u32, u64>;

  i32 total;
  Squares squares;

  // The compiler drops a sum that nobody reads.
  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      const i32 x = integer_or(batch, i, 0);
      total += x;
      squares += u32(x) * u32(x);
    }
  }
};

}  // namespace mgreduce
