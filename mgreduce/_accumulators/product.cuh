// Products. The twins are in product.py.
//
// Zero bytes must be the identity, so a state holds its product's bits XOR those of 1.
#pragma once

#include "subtotal.cuh"

namespace mgreduce {

// Wraps modulo 2^64, which serves signed and unsigned values alike.
struct IntegerProduct {
  u64 flipped;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    // As many narrow factors as fill 32 bits are multiplied there, at a third of the cost.
    using Value = typename Batch::Value;
    using Part = Either<sizeof(Value) <= 2, Either<is_signed<Value>, i32, u32>, u64>;
    constexpr int factors = sizeof(Value) <= 2 ? 4 / sizeof(Value) : 1;
    u64 product = value();
    Part part = 1;
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      part *= Part(integer_or(batch, i, 1));
      if (i % factors == factors - 1 || i == Batch::size - 1) product *= u64(part), part = 1;
    }
    flipped = product ^ 1;
  }

  MG_INLINE void merge(const IntegerProduct& other) { flipped = value() * other.value() ^ 1; }
  MG_INLINE u64 value() const { return flipped ^ 1; }
};

// Keeps the exponent apart, so that no order of factors overflows or underflows on the way.
template <class Wide>
struct ScaledProduct {
  Wide flipped;
  i64 exponent;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    // A double holds the product of any four narrower floats.
    constexpr bool narrow = sizeof(typename Batch::Value) < sizeof(Wide);
    Wide product = flip(flipped);
    int powers = 0;
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      if (batch.valid(i)) {
        const Wide factor = convert<Wide>(batch.value(i));
        product = product * (narrow ? factor : mantissa(factor, powers));
      }
      if ((narrow && i % 4 == 3) || i == Batch::size - 1) product = mantissa(product, powers);
    }
    flipped = flip(product);
    exponent += powers;
  }

  MG_INLINE void merge(const ScaledProduct& other) {
    int powers = 0;
    flipped = flip(mantissa(flip(flipped) * flip(other.flipped), powers));
    exponent += other.exponent + powers;
  }

  MG_INLINE Wide value() const {
    return scaled(flip(flipped), int(greater(lesser(exponent, i64(4096)), i64(-4096))));
  }

  static MG_INLINE double flip(double x) {
    return bit_cast<double>(bit_cast<u64>(x) ^ bit_cast<u64>(1.0));
  }
  static MG_INLINE Complex<double> flip(Complex<double> z) { return {flip(z.real), z.imag}; }

  static MG_INLINE double scaled(double x, int power) { return ldexp(x, power); }
  static MG_INLINE Complex<double> scaled(Complex<double> z, int power) {
    return {ldexp(z.real, power), ldexp(z.imag, power)};
  }

  static MG_INLINE int exponent_field(double x) { return bit_cast<u64>(x) >> 52 & 0x7ff; }
  static MG_INLINE int exponent_field(Complex<double> z) {
    return greater(exponent_field(z.real), exponent_field(z.imag));
  }

  // Brings `x` near 1, and adds to `powers` what it took out.
  static MG_INLINE Wide mantissa(Wide x, int& powers) {
    if (exponent_field(x) == 0) {
      x = x * 0x1p64;
      powers -= 64;
    }
    const int power = lesser(exponent_field(x) - 1023, 1022);
    powers += power;
    return x * power_of_two(-power);
  }
};

}  // namespace mgreduce
