// A sum whose bits don't depend on the order of its values. The twin is in binned.py.
//
// Bin b counts units of 2^(Base + 22 b). A value's digit in bin b is round(x / unit_b) minus
// 2^22 round(x / unit_(b+1)), which depends on that value alone. A state holds the exact totals of
// the digits in the `Limbs` bins that end at the highest one any value needs.
#pragma once

#include "compensated.cuh"

namespace mgreduce {

template <int Limbs, int Base>
struct BinnedSum {
  static constexpr int bits = 22;
  enum : u32 { positive_infinity = 1, negative_infinity = 2, nan = 3 };

  i64 limbs[Limbs];  // from the highest bin down
  u32 lowest;        // the last limb's bin
  u32 flags;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    double values[Batch::size];
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      values[i] = convert<double>(batch.valid(i) ? batch.value(i) : typename Batch::Value{});
      largest = greater(largest, u32(bit_cast<u64>(values[i]) >> 32) << 1);
    }
    const int field = largest >> 21;
    // The top bin holds values below 2^21 units, so that none has a digit above it.
    const int excess = field - 1023 - (bits - 2) - top_exponent();
    if (excess > 0 || field == 0x7ff) {
      if (field == 0x7ff) {
        // The flags now decide the result, whatever the limbs hold.
#pragma unroll
        for (double x : values) {
          if (!is_finite(x)) flags |= x != x ? nan : x > 0 ? positive_infinity : negative_infinity;
        }
        return;
      }
      raise_to(lowest + (excess + bits - 1) / bits);
    }
    add_digits(values, power_of_two(-top_exponent()));
  }

  // `scale` brings the values to units of the top bin, which must hold them.
  template <int Count>
  MG_INLINE void add_digits(const double (&values)[Count], double scale) {
    static_assert(Count <= 512, "the digits must add up within 32 bits");
    // Adding 1.5 * 2^52 units rounds to whole units, and leaves their number in the low word.
    // One remainder serves two bins, since it is short of 2^51 units of both.
    u32 counts[Limbs] = {};
#pragma unroll
    for (double x : values) {
      double rest = x * scale, rounder = 0x1.8p52;
#pragma unroll
      for (int k = 0; k < Limbs; ++k, rounder *= 0x1p-22) {
        const double rounded = rest + rounder;
        counts[k] += u32(bit_cast<u64>(rounded));
        if (k % 2 == 1) rest -= rounded - rounder;
      }
    }
#pragma unroll
    for (int k = 0; k < Limbs; ++k) {
      limbs[k] += i32(k % 2 == 1 ? counts[k] - (counts[k - 1] << bits) : counts[k]);
    }
  }

  MG_INLINE void merge(BinnedSum other) {
    if (lowest != other.lowest) {
      raise_to(other.lowest);
      other.raise_to(lowest);
    }
#pragma unroll
    for (int k = 0; k < Limbs; ++k) limbs[k] += other.limbs[k];
    flags |= other.flags;
  }

  MG_INLINE double value() const { return over(1); }

  // The sum divided by `count`. Dividing before scaling keeps a mean from overflowing.
  MG_INLINE double over(double count) const {
    if (flags == nan) return not_a_number();
    if (flags) return flags == positive_infinity ? infinity() : -infinity();
    return in_top_units() / count * power_of_two(top_exponent());
  }

  // The limbs after carrying, which makes two more at the top. Only the first can be negative.
  MG_INLINE Array<i32, Limbs + 2> digits() const {
    Array<i32, Limbs + 2> digits;
    i64 carry = 0;
#pragma unroll
    for (int k = Limbs + 1; k > 0; --k) {
      if (k > 1) carry += limbs[k - 2];
      digits[k] = i32(carry & ((1 << bits) - 1));
      carry >>= bits;
    }
    digits[0] = i32(carry);
    return digits;
  }

  MG_INLINE double in_top_units() const {
    const auto carried = digits();
    // Adding from the top limb down makes any cancellation exact.
    double total = double(i64(carried[0]) * (1 << bits) + carried[1]) * 0x1p22, error = 0, unit = 1;
#pragma unroll
    for (int k = 0; k < Limbs; ++k, unit *= 0x1p-22) {
      const double amount = double(carried[k + 2]) * unit, sum = total + amount;
      error += rounding_error(total, amount, sum);
      total = sum;
    }
    return total + error;
  }

  MG_INLINE int top_exponent() const { return Base + bits * (int(lowest) + Limbs - 1); }

  MG_INLINE void raise_to(u32 bin) {
    if (bin <= lowest) return;
#pragma unroll 1
    for (u32 steps = lesser(bin - lowest, u32(Limbs)); steps > 0; --steps) {
#pragma unroll
      for (int k = Limbs - 1; k > 0; --k) limbs[k] = limbs[k - 1];
      limbs[0] = 0;
    }
    lowest = bin;
  }
};

// One real sum for each part of a complex number.
template <class Sum>
struct ComplexBinnedSum {
  Sum real, imag;

  template <class Batch, bool Imaginary>
  struct Part : Batch {
    using Value = decltype(Batch::Value::real);
    MG_INLINE Value value(int i) const {
      return Imaginary ? Batch::value(i).imag : Batch::value(i).real;
    }
  };

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    real.add(Part<Batch, false>{batch});
    imag.add(Part<Batch, true>{batch});
  }

  MG_INLINE void merge(const ComplexBinnedSum& other) {
    real.merge(other.real);
    imag.merge(other.imag);
  }

  MG_INLINE Complex<double> value() const { return over(1); }
  MG_INLINE Complex<double> over(double count) const {
    return {real.over(count), imag.over(count)};
  }
};

}  // namespace mgreduce
