// Sums. The twins are in sum.py.
#pragma once

#include "compensated.cuh"
#include "subtotal.cuh"

namespace mgreduce {

// Wraps modulo 2^64, which serves signed and unsigned values alike.
struct IntegerSum {
  u64 total;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    // A batch of narrow values fits 32 bits, where adding costs half as much.
    using Sum = Either<sizeof(typename Batch::Value) <= 2, i32, u64>;
    Sum sum = 0;
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) sum += Sum(integer_or(batch, i, 0));
    total += u64(sum);
  }

  static MG_INLINE IntegerSum of(i64 sum) { return {u64(sum)}; }

  MG_INLINE void merge(const IntegerSum& other) { total += other.total; }
  MG_INLINE u64 value() const { return total; }
};

// The exact sum of integers, in 128 bits, for a mean.
struct LongSum {
  u64 low;
  i64 high;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    using Value = typename Batch::Value;
    Either<sizeof(Value) <= 2, i32, i64> lows = 0, highs = 0;
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      const auto value = integer_or(batch, i, 0);
      if constexpr (sizeof(Value) == 8) {
        lows += u32(value);
        highs += value >> 32;
      } else {
        lows += value;
      }
    }
    merge(of(lows));
    if constexpr (sizeof(Value) == 8) merge({u64(highs) << 32, highs >> 32});
  }

  static MG_INLINE LongSum of(i64 sum) { return {u64(sum), sum >> 63}; }

  MG_INLINE void merge(const LongSum& other) {
    low += other.low;
    high += other.high + (low < other.low);
  }

  // Adding from the top word down makes any cancellation exact.
  MG_INLINE double value() const {
    if (high == i64(low) >> 63) return widen(i64(low));
    return (widen(high) * 0x1p32 + widen(low >> 32)) * 0x1p32 + double(u32(low));
  }
};

// How many elements pass the filters.
struct Count {
  i64 total;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    total += batch.count();
  }

  MG_INLINE void merge(const Count& other) { total += other.total; }
  MG_INLINE i64 value() const { return total; }
};

template <class Value>
struct Subtotal<Count, Value> {
  int total;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    total += batch.count();
  }

  MG_INLINE Count settled() const { return {total}; }
};

template <class Sum, class Value>
struct ShortSum : IntegerSums<Value> {
  MG_INLINE Sum settled() const { return Sum::of(this->total); }
};

template <class Value>
struct Subtotal<IntegerSum, Value>
    : Either<is_short_integer<Value>, ShortSum<IntegerSum, Value>, Itself<IntegerSum>> {};

template <class Value>
struct Subtotal<LongSum, Value>
    : Either<is_short_integer<Value>, ShortSum<LongSum, Value>, Itself<LongSum>> {};

template <class Wide, class Batch>
MG_INLINE Wide batch_total(const Batch& batch) {
  return pairwise_sum<Batch::size>([&](int i) {
    if constexpr (Batch::weighted) {
      return batch.valid(i) ? convert<Wide>(batch.value(i)) * batch.weight(i) : Wide{};
    } else {
      return convert<Wide>(batch.valid(i) ? batch.value(i) : typename Batch::Value{});
    }
  });
}

// The sum of float16 or float32: the 29 spare bits of a double absorb the rounding.
template <class Wide>
struct WideSum {
  Wide total;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    total = total + batch_total<Wide>(batch);
  }

  MG_INLINE void merge(const WideSum& other) { total = total + other.total; }
  MG_INLINE Wide value() const { return total; }
};

// The sum of float64. Compensating once a batch, not once a value, keeps pace with memory.
template <class Wide>
struct CompensatedSum {
  Wide total, error;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    if constexpr (Batch::is_first) {
      total = total + batch_total<Wide>(batch);
    } else {
      increase(batch_total<Wide>(batch));
    }
  }

  MG_INLINE void merge(const CompensatedSum& other) {
    increase(other.total);
    error = error + other.error;
  }

  MG_INLINE Wide value() const { return corrected(total, error); }

  MG_INLINE void increase(Wide amount) {
    const Wide sum = total + amount;
    error = error + rounding_error(total, amount, sum);
    total = sum;
  }
};

template <class Accumulator, class Value>
struct ShortSquares : IntegerSums<Value> {
  MG_INLINE Accumulator settled() const { return {{double(this->squares)}}; }
};

// Feeds a float sum with the squared magnitudes of the values.
template <class Sum>
struct SumOfSquares {
  Sum sum;

  template <class Batch>
  struct Squares : Batch {
    using Value = double;
    MG_INLINE double value(int i) const { return squared_magnitude(widen(Batch::value(i))); }
  };

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    using Value = typename Batch::Value;
    if constexpr (Batch::is_first && is_short_integer<Value> && !Batch::weighted) {
      *this = state_of<ShortSquares<SumOfSquares, Value>>(batch);
    } else {
      sum.add(Squares<Batch>{batch});
    }
  }

  MG_INLINE void merge(const SumOfSquares& other) { sum.merge(other.sum); }
  MG_INLINE double value() const { return sum.value(); }
};

template <class Sum, class Value>
struct Subtotal<SumOfSquares<Sum>, Value>
    : Either<is_short_integer<Value>, ShortSquares<SumOfSquares<Sum>, Value>,
             Itself<SumOfSquares<Sum>>> {};

}  // namespace mgreduce
