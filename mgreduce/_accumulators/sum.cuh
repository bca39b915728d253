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

template <class Wide, class Batch>
MG_INLINE Wide batch_total(const Batch& batch) {
  return pairwise_sum<Batch::size>([&](int i) {
    return convert<Wide>(batch.valid(i) ? batch.value(i) : typename Batch::Value{});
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

}  // namespace mgreduce
