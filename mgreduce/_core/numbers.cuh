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
  MG_INLINE Complex operator/(Real x) const { return {real / x, imag / x}; }
};

template <class T>
constexpr bool is_complex = false;
template <class Real>
constexpr bool is_complex<Complex<Real>> = true;

template <class T>
constexpr bool is_float = same<T, Half> || same<T, float> || same<T, double>;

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
      return {Real(x), Real(0)};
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
    return (x.bits & 0x7fff) > 0x7c00;
  } else if constexpr (is_float<T>) {
    return x != x;
  } else {
    return false;
  }
}

MG_INLINE bool is_finite(double x) { return (bit_cast<u64>(x) >> 52 & 0x7ff) != 0x7ff; }

}  // namespace mgreduce
