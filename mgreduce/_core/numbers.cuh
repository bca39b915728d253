// NumPy's element types, and conversions between them with NumPy's meaning.
#pragma once

#include "generic.cuh"
#include "intrinsics.cuh"

namespace mgreduce {

struct Half {
  u16 bits;
};

template <class Real>
struct Complex {
  Real real, imag;

  MG_INLINE Complex operator+(Complex z) const { return {real + z.real, imag + z.imag}; }
  MG_INLINE Complex operator-(Complex z) const { return {real - z.real, imag - z.imag}; }
  MG_INLINE Complex operator*(Real x) const { return {real * x, imag * x}; }
  MG_INLINE Complex operator*(Complex z) const {
    return {real * z.real - imag * z.imag, real * z.imag + imag * z.real};
  }
  MG_INLINE Complex operator/(Real x) const { return {real / x, imag / x}; }
};

template <class T>
constexpr bool is_complex = false;
template <class Real>
constexpr bool is_complex<Complex<Real>> = true;

template <class T>
constexpr bool is_float = same<T, Half> || same<T, float> || same<T, double>;

template <class T>
constexpr bool is_signed = same<T, i8> || same<T, i16> || same<T, i32> || same<T, i64>;

template <class To, class From>
MG_INLINE To convert(From x) {
  if constexpr (same<To, From>) {
    return x;
  } else if constexpr (same<From, Half>) {
    return convert<To>(widen_half(x.bits));
  } else if constexpr (is_complex<To>) {
    using Real = decltype(To::real);
    if constexpr (is_complex<From>) {
      return {Real(x.real), Real(x.imag)};
    } else {
      return {convert<Real>(x), Real(0)};
    }
  } else if constexpr (is_complex<From>) {
    if constexpr (same<To, bool>) {
      return x.real != 0 || x.imag != 0;
    } else {
      return convert<To>(x.real);
    }
  } else if constexpr (same<To, Half>) {
    return {round_to_half(double(x))};
  } else if constexpr (same<To, bool>) {
    return x != 0;
#if defined(__AVX2__) && !defined(__AVX512DQ__)
  } else if constexpr (same<To, double> && sizeof(From) == 8) {
    // AVX2 can't convert 64-bit integers, so a cast would keep a CPU's whole loop from using
    // vectors. Each half becomes the fraction of a double, and only their sum rounds.
    constexpr u64 bias = is_signed<From> ? u64(1) << 63 : 0;
    const double high = bit_cast<double>((x ^ bias) >> 32 | u64(0x453) << 52);
    return (high - (0x1p84 + 0x1p52 + bias)) + bit_cast<double>(u32(x) | u64(0x433) << 52);
#endif
  } else if constexpr (is_float<From> && !is_float<To>) {
    // A GPU saturates where NumPy wraps, so go through 64 bits.
    return x < 0 ? To(i64(x)) : To(u64(x));
  } else {
    return To(x);
  }
}

template <class T>
MG_INLINE bool is_nan(T x) {
  if constexpr (is_complex<T>) {
    return is_nan(x.real) || is_nan(x.imag);
  } else if constexpr (same<T, Half>) {
    return is_nan(convert<float>(x));
  } else if constexpr (is_float<T>) {
    return x != x;
  } else {
    return false;
  }
}

template <class T>
MG_INLINE bool equal(T a, T b) {
  if constexpr (is_complex<T>) {
    return a.real == b.real && a.imag == b.imag;
  } else if constexpr (same<T, Half>) {
    return convert<float>(a) == convert<float>(b);
  } else {
    return a == b;
  }
}

MG_INLINE bool is_finite(double x) { return (bit_cast<u64>(x) >> 52 & 0x7ff) != 0x7ff; }

MG_INLINE double not_a_number() { return bit_cast<double>(u64(0x7ff8) << 48); }

MG_INLINE double infinity() { return bit_cast<double>(u64(0x7ff) << 52); }

// `exponent` lies in [-1022, 1023].
MG_INLINE double power_of_two(int exponent) { return bit_cast<double>(u64(exponent + 1023) << 52); }

// NaN with NumPy's own bits, whichever instruction made it.
template <class T>
MG_INLINE T with_canonical_nan(T x) {
  if constexpr (is_complex<T>) {
    return {with_canonical_nan(x.real), with_canonical_nan(x.imag)};
  } else if constexpr (same<T, Half>) {
    return is_nan(x) ? Half{0x7e00} : x;
  } else if constexpr (same<T, float>) {
    return bit_cast<float>(is_nan(x) ? 0x7fc00000u : bit_cast<u32>(x));
  } else if constexpr (same<T, double>) {
    return bit_cast<double>(is_nan(x) ? u64(0x7ff8) << 48 : bit_cast<u64>(x));
  } else {
    return x;
  }
}

template <class T>
MG_INLINE auto widen(T x) {
  return convert<Either<is_complex<T>, Complex<double>, double>>(x);
}

MG_INLINE double squared_magnitude(double x) { return x * x; }
MG_INLINE double squared_magnitude(Complex<double> z) { return z.real * z.real + z.imag * z.imag; }

}  // namespace mgreduce
