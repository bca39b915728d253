// Sums. The twins are in sum.py.
#pragma once

#include "compensated.cuh"

namespace mgreduce {

// Wraps modulo 2^64, which serves signed and unsigned values alike.
struct IntegerSum {
  u64 total;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    // A batch of narrow values fits 32 bits, where adding costs half as much.
    using Subtotal = Either<sizeof(typename Batch::Value) <= 2, i32, u64>;
    Subtotal subtotal = 0;
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      subtotal += batch.valid(i) ? Subtotal(batch.value(i)) : 0;
    }
    total += u64(subtotal);
  }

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
    using Subtotal = Either<sizeof(Value) <= 2, i32, i64>;
    Subtotal lows = 0, highs = 0;
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      const Value value = batch.valid(i) ? batch.value(i) : Value{};
      if constexpr (sizeof(Value) == 8) {
        lows += u32(value);
        highs += value >> 32;
      } else {
        lows += value;
      }
    }
    merge({u64(i64(lows)), i64(lows) >> 63});
    if constexpr (sizeof(Value) == 8) merge({u64(highs) << 32, highs >> 32});
  }

  MG_INLINE void merge(const LongSum& other) {
    low += other.low;
    high += other.high + (low < other.low);
  }

  // From the top down, where any cancellation is exact.
  MG_INLINE double value() const {
    return (double(high) * 0x1p32 + double(low >> 32)) * 0x1p32 + double(u32(low));
  }
};

// How many elements pass the filters.
struct Count {
  i64 total;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    int subtotal = 0;
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) subtotal += batch.valid(i);
    total += subtotal;
  }

  MG_INLINE void merge(const Count& other) { total += other.total; }
  MG_INLINE i64 value() const { return total; }
};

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

// For float16 and float32: the 29 spare bits of a double absorb the rounding.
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

// For float64. Compensating once a batch, not once a value, keeps pace with memory.
template <class Wide>
struct CompensatedSum {
  Wide total, error;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    increase(batch_total<Wide>(batch));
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
    sum.add(Squares<Batch>{batch});
  }

  MG_INLINE void merge(const SumOfSquares& other) { sum.merge(other.sum); }
  MG_INLINE double value() const { return sum.value(); }
};

}  // namespace mgreduce
