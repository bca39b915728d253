// The elementwise operations, with NumPy's meaning. The table is in operations.py.
// Each returns type R. Its inputs have the types of NumPy's own loop, with float in place of Half.
#pragma once

#include "elementary.cuh"
#include "keys.cuh"

namespace mgreduce::op {

#define MG_OPERATION(name, parameters, ...)            \
  struct name {                                        \
    template <class R, class T, class U = T>           \
    static MG_INLINE R apply parameters {              \
      return __VA_ARGS__;                              \
    }                                                  \
  }
#define MG_UNARY(name, ...) MG_OPERATION(name, (T x), __VA_ARGS__)
#define MG_BINARY(name, ...) MG_OPERATION(name, (T x, U y), __VA_ARGS__)

MG_UNARY(cast, convert<R>(x));
MG_UNARY(key, R(Ranking<T, true>::rank(x)));
MG_UNARY(to_integer, truncated<R>(x));
MG_OPERATION(where, (bool chosen, T x, T y), chosen ? x : y);

MG_BINARY(add, R(wrapping(x) + wrapping(y)));
MG_BINARY(subtract, R(wrapping(x) - wrapping(y)));
MG_BINARY(multiply, R(wrapping(x) * wrapping(y)));
MG_BINARY(divide, quotient(x, y));
MG_BINARY(floor_divide, floored(x, y).whole);
MG_BINARY(remainder, floored(x, y).rest);
MG_BINARY(fmod, truncated_rest(x, y));
MG_BINARY(power, raised(x, y));
MG_UNARY(square, R(wrapping(x) * wrapping(x)));
MG_UNARY(reciprocal, quotient(convert<T>(1), x));
MG_UNARY(negative, negated(x));
MG_UNARY(positive, x);
MG_UNARY(absolute, magnitude(x));
MG_UNARY(sign, is_nan(x) ? x : R((x > 0) - (x < 0)));
using fabs = absolute;

MG_UNARY(real, x.real);
MG_UNARY(imag, imaginary_part(x));
MG_BINARY(from_parts, R{x, y});
MG_UNARY(conjugate, conjugated(x));

MG_BINARY(equal, is_equal(x, y));
MG_BINARY(not_equal, !is_equal(x, y));
MG_BINARY(less, is_less(x, y));
MG_BINARY(greater, is_less(y, x));
MG_BINARY(less_equal, is_at_most(x, y));
MG_BINARY(greater_equal, is_at_most(y, x));

// Of two zeros, NumPy gives the second on x86.
MG_BINARY(minimum, x < y || is_nan(x) ? x : y);
MG_BINARY(maximum, x > y || is_nan(x) ? x : y);
MG_BINARY(fmin, x < y || is_nan(y) ? x : y);
MG_BINARY(fmax, x > y || is_nan(y) ? x : y);

MG_UNARY(isnan, is_nan(x));
MG_UNARY(not_nan, !is_nan(x));
MG_UNARY(isinf, has_infinity(x));
MG_UNARY(isfinite, !is_nan(x) && !has_infinity(x));

MG_UNARY(logical_not, !convert<bool>(x));
MG_BINARY(logical_and, convert<bool>(x) & convert<bool>(y));
MG_BINARY(logical_or, convert<bool>(x) | convert<bool>(y));
MG_BINARY(logical_xor, convert<bool>(x) != convert<bool>(y));

MG_UNARY(invert, same<T, bool> ? R(!x) : R(~wrapping(x)));
MG_BINARY(bitwise_and, R(x & y));
MG_BINARY(bitwise_or, R(x | y));
MG_BINARY(bitwise_xor, R(x ^ y));
MG_BINARY(left_shift, u64(y) < 8 * sizeof(T) ? R(wrapping(x) << y) : R(0));
MG_BINARY(right_shift, u64(y) < 8 * sizeof(T) ? R(x >> y) : R(-i32(x < 0)));

MG_UNARY(deg2rad, x * (T(pi) / T(180)));
MG_UNARY(rad2deg, x * (T(180) / T(pi)));
using radians = deg2rad;
using degrees = rad2deg;

#define MG_FROM_LIBRARY(name, function) MG_UNARY(name, library::function(x))
MG_FROM_LIBRARY(floor, floor);
MG_FROM_LIBRARY(ceil, ceil);
MG_FROM_LIBRARY(trunc, trunc);
MG_FROM_LIBRARY(rint, rint);
MG_FROM_LIBRARY(sqrt, sqrt);
MG_FROM_LIBRARY(cbrt, cbrt);
MG_FROM_LIBRARY(exp, exp);
MG_FROM_LIBRARY(exp2, exp2);
MG_FROM_LIBRARY(expm1, expm1);
MG_FROM_LIBRARY(log, log);
MG_FROM_LIBRARY(log2, log2);
MG_FROM_LIBRARY(log10, log10);
MG_FROM_LIBRARY(log1p, log1p);
MG_FROM_LIBRARY(sin, sin);
MG_FROM_LIBRARY(cos, cos);
MG_FROM_LIBRARY(tan, tan);
MG_FROM_LIBRARY(arcsin, asin);
MG_FROM_LIBRARY(arccos, acos);
MG_FROM_LIBRARY(arctan, atan);
MG_FROM_LIBRARY(sinh, sinh);
MG_FROM_LIBRARY(cosh, cosh);
MG_FROM_LIBRARY(tanh, tanh);
MG_FROM_LIBRARY(arcsinh, asinh);
MG_FROM_LIBRARY(arccosh, acosh);
MG_FROM_LIBRARY(arctanh, atanh);
MG_BINARY(arctan2, library::atan2(x, y));
MG_BINARY(hypot, library::hypot(x, y));

}  // namespace mgreduce::op
