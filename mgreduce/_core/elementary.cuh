// Arithmetic where C++ leaves a case undefined, or defines it differently from NumPy.
#pragma once

#include "numbers.cuh"

// For long and rarely used functions: a kernel that calls one copy compiles sooner.
#define MG_CALLED __device__ __noinline__ static

namespace mgreduce {

constexpr double pi = 3.141592653589793;

// CUDA's functions, for floats and doubles alike. Those that round also take integers.
namespace library {

#define MG_BOTH(name)                                      \
  MG_INLINE float name(float x) { return ::name##f(x); }   \
  MG_INLINE double name(double x) { return ::name(x); }
#define MG_ROUNDING(name) \
  MG_BOTH(name)           \
  template <class Whole>  \
  MG_INLINE Whole name(Whole x) { return x; }
// CUDA's float version errs by 3 or 4 ulp, which would leave no room for NumPy's own error.
#define MG_IN_DOUBLE(name)                               \
  MG_CALLED double name(double x) { return ::name(x); }  \
  MG_INLINE float name(float x) { return float(name(double(x))); }
#define MG_PAIR_IN_DOUBLE(name)                                       \
  MG_CALLED double name(double x, double y) { return ::name(x, y); }  \
  MG_INLINE float name(float x, float y) { return float(name(double(x), double(y))); }

MG_ROUNDING(floor) MG_ROUNDING(ceil) MG_ROUNDING(trunc) MG_BOTH(rint) MG_BOTH(fabs)
MG_BOTH(sqrt) MG_BOTH(cbrt) MG_BOTH(exp) MG_BOTH(exp2) MG_BOTH(expm1)
MG_BOTH(log) MG_BOTH(log2) MG_BOTH(log10) MG_BOTH(log1p)
MG_BOTH(sin) MG_BOTH(cos) MG_BOTH(asin) MG_BOTH(acos) MG_BOTH(atan) MG_BOTH(cosh) MG_BOTH(tanh)
MG_IN_DOUBLE(tan) MG_IN_DOUBLE(sinh) MG_IN_DOUBLE(asinh) MG_IN_DOUBLE(acosh) MG_IN_DOUBLE(atanh)
MG_PAIR_IN_DOUBLE(pow) MG_PAIR_IN_DOUBLE(atan2) MG_PAIR_IN_DOUBLE(fmod)

// CUDA's hypot may err by 2 ulp, which turns the largest double into infinity.
MG_CALLED double hypot(double x, double y) {
  const double a = fabs(x), b = fabs(y);
  return a < b * 0x1p-27 ? b : b < a * 0x1p-27 ? a : ::hypot(x, y);
}
// A double holds a float's square exactly.
MG_INLINE float hypot(float x, float y) {
  const bool infinite = fabs(x) == infinity() || fabs(y) == infinity();
  return float(infinite ? infinity() : ::sqrt(double(x) * x + double(y) * y));
}

MG_CALLED Complex<double> sqrt(Complex<double> z) {
  const double x = fabs(z.real), y = fabs(z.imag), larger = greater(x, y);
  if (y == infinity()) return {y, z.imag};
  if (x == 0 && y == 0) return {0, z.imag};
  // A power of 4 keeps the sum below from overflowing or losing digits.
  const double scale = larger > 0x1p1000 ? 0x1p-2 : larger < 0x1p-1000 ? 0x1p200 : 1;
  const double major = ::sqrt((x * scale + hypot(x * scale, y * scale)) / 2) / ::sqrt(scale);
  const double minor = y / (2 * major);
  return z.real < 0 ? Complex<double>{minor, ::copysign(major, z.imag)}
                    : Complex<double>{major, ::copysign(minor, z.imag)};
}

MG_CALLED Complex<double> exp(Complex<double> z) {
  if (z.imag == 0) return {::exp(z.real), z.imag};
  if (fabs(z.real) == infinity() && !is_finite(z.imag)) {
    return z.real < 0 ? Complex<double>{0, 0} : Complex<double>{z.real, not_a_number()};
  }
  // The parts may fit where the magnitude doesn't.
  const double rest = z.real > 700 ? ::exp(z.real - 700) : 1, size = ::exp(lesser(z.real, 700.0));
  return {size * ::cos(z.imag) * rest, size * ::sin(z.imag) * rest};
}

MG_CALLED Complex<double> log(Complex<double> z) {
  const double a = fabs(z.real), b = fabs(z.imag), size = hypot(a, b);
  const double angle = atan2(z.imag, z.real);
  if (size > 0.7 && size < 1.5) {
    const double x = greater(a, b), y = lesser(a, b);
    return {::log1p(fma(y, y, (x - 1) * (x + 1))) / 2, angle};
  }
  const double scale = size > 0x1p1000 ? 0.5 : size < 0x1p-1000 ? 0x1p60 : 1;
  return {::log(hypot(a * scale, b * scale)) - ::log(scale), angle};
}

#define MG_COMPLEX_IN_DOUBLE(name) \
  MG_INLINE Complex<float> name(Complex<float> z) { return convert<Complex<float>>(name(widen(z))); }
MG_COMPLEX_IN_DOUBLE(sqrt) MG_COMPLEX_IN_DOUBLE(exp) MG_COMPLEX_IN_DOUBLE(log)

}  // namespace library

// Turns integers into unsigned ones, whose overflow wraps. Other numbers stay as they are.
template <class T>
MG_INLINE auto wrapping(T x) {
  if constexpr (is_float<T> || is_complex<T>) {
    return x;
  } else {
    return Either<sizeof(T) == 8, u64, u32>(x);
  }
}

template <class T>
MG_INLINE T negated(T x) {
  if constexpr (is_complex<T>) {
    return {-x.real, -x.imag};
  } else {
    return T(-wrapping(x));
  }
}

template <class T>
MG_INLINE auto magnitude(T x) {
  if constexpr (is_complex<T>) {
    return library::hypot(x.real, x.imag);
  } else if constexpr (is_float<T>) {
    return library::fabs(x);
  } else {
    return x < 0 ? negated(x) : x;
  }
}

template <class T>
MG_INLINE auto imaginary_part(T x) {
  if constexpr (is_complex<T>) {
    return x.imag;
  } else {
    return T{};
  }
}

template <class T>
MG_INLINE T conjugated(T x) {
  if constexpr (is_complex<T>) x.imag = -x.imag;
  return x;
}

template <class T>
MG_INLINE bool has_infinity(T x) {
  if constexpr (is_complex<T>) {
    return has_infinity(x.real) || has_infinity(x.imag);
  } else if constexpr (is_float<T>) {
    return magnitude(x) == T(infinity());
  } else {
    return false;
  }
}

// NumPy compares an int64 and a uint64 by their values.
template <class T, class U>
MG_INLINE bool is_equal(T x, U y) {
  if constexpr (same<T, U>) {
    return equal(x, y);
  } else {
    return x >= 0 && y >= 0 && u64(x) == u64(y);
  }
}

template <class T, class U>
MG_INLINE bool is_less(T x, U y) {
  if constexpr (same<T, U>) {
    return x < y;
  } else {
    return x < 0 || (y >= 0 && u64(x) < u64(y));
  }
}

template <class T, class U>
MG_INLINE bool is_at_most(T x, U y) {
  if constexpr (same<T, U>) {
    return x <= y;
  } else {
    return !is_less(y, x);
  }
}

// Smith's method, for complex numbers: dividing by the larger part first avoids overflow.
template <class T>
MG_INLINE T quotient(T x, T y) {
  if constexpr (is_complex<T>) {
    if (y.real == 0 && y.imag == 0) return x / magnitude(y.real);
    if (!(magnitude(y.real) >= magnitude(y.imag))) {
      x = {x.imag, -x.real};
      y = {y.imag, -y.real};
    }
    const auto slope = y.imag / y.real;
    return T{x.real + x.imag * slope, x.imag - x.real * slope} * (1 / (y.real + y.imag * slope));
  } else {
    return x / y;
  }
}

template <class T>
MG_INLINE T truncated_rest(T x, T y) {
  if constexpr (is_float<T>) {
    return library::fmod(x, y);
  } else {
    return y == 0 || (is_signed<T> && y == T(-1)) ? T(0) : T(x % y);
  }
}

template <class T>
struct Floored {
  T whole, rest;  // the rest has the divisor's sign
};

template <class T>
MG_INLINE Floored<T> floored(T x, T y) {
  const T rest = truncated_rest(x, y);
  const bool behind = rest != 0 && (rest < 0) != (y < 0);
  if constexpr (is_float<T>) {
    if (y == 0) return {x / y, rest};
    // Rounding may leave this a little off the whole number that it stands for.
    const T about = (x - rest) / y - T(behind), below = library::floor(about);
    const T whole = about == 0 ? T(::copysign(0.0, double(x / y))) : below + T(about - below > T(0.5));
    return {whole, rest == 0 ? T(::copysign(0.0, double(y))) : behind ? rest + y : rest};
  } else {
    const T whole = y == 0 ? T(0) : is_signed<T> && y == T(-1) ? negated(x) : T(x / y);
    return {T(whole - behind), behind ? T(rest + y) : rest};
  }
}

template <class T>
MG_INLINE T raised(T x, T y) {
  if constexpr (is_float<T>) {
    return library::pow(x, y);
  } else {
    auto result = wrapping(T(1)), factor = wrapping(x);
#pragma unroll 1
    for (auto bits = wrapping(y); bits; bits >>= 1, factor *= factor) {
      if (bits & 1) result *= factor;
    }
    return T(result);
  }
}

// NumPy leaves a float that the integer can't hold to the processor. This is what x86 gives.
template <class R, class T>
MG_INLINE R truncated(T x) {
  if constexpr (same<R, u64>) {
    const bool high = x >= T(0x1p63);
    return u64(truncated<i64>(high ? x - T(0x1p63) : x)) ^ u64(high) << 63;
  } else if constexpr (same<R, i64> || same<R, u32>) {
    return R(magnitude(x) < T(0x1p63) ? i64(x) : i64(u64(1) << 63));
  } else {
    return R(magnitude(x) < T(0x1p31) ? i32(x) : i32(1u << 31));
  }
}

}  // namespace mgreduce
