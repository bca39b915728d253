// Takes the place of intrinsics.cuh and of CUDA's built-ins. Nothing here calls a library, so that
// loops over lanes still vectorise. Standard headers would lengthen every compile.
#pragma once

#define __device__
// The entry point is flattened. GCC's flattening stops at a function that is marked always_inline,
// and the lambdas inside one are then inlined too late to vectorise.
#ifdef __clang__
#define __forceinline__ inline __attribute__((always_inline))
#else
#define __forceinline__ inline
#endif
#define __noinline__ __attribute__((noinline))

extern "C" {
void* memcpy(void*, const void*, __SIZE_TYPE__);
void* memset(void*, int, __SIZE_TYPE__);
double fma(double, double, double);
double frexp(double, int*);
#define MG_ONE(name) double name(double); float name##f(float);
#define MG_TWO(name) double name(double, double);
MG_ONE(fabs) MG_ONE(floor) MG_ONE(ceil) MG_ONE(trunc) MG_ONE(rint) MG_ONE(sqrt) MG_ONE(cbrt)
MG_ONE(exp) MG_ONE(exp2) MG_ONE(expm1) MG_ONE(log) MG_ONE(log2) MG_ONE(log10) MG_ONE(log1p)
MG_ONE(sin) MG_ONE(cos) MG_ONE(tan) MG_ONE(asin) MG_ONE(acos) MG_ONE(atan)
MG_ONE(sinh) MG_ONE(cosh) MG_ONE(tanh) MG_ONE(asinh) MG_ONE(acosh) MG_ONE(atanh)
MG_TWO(pow) MG_TWO(atan2) MG_TWO(fmod) MG_TWO(hypot) MG_TWO(copysign)
}

namespace mgreduce {

__forceinline__ float widen_half(unsigned short bits) {
  const unsigned size = bits & 0x7fff;
  const unsigned rebiased = (size << 13) + (size < 0x7c00 ? 112u << 23 : 224u << 23);
  const unsigned subnormal = __builtin_bit_cast(unsigned, float(int(size)) * 0x1p-24f);
  return __builtin_bit_cast(float, (size < 0x400 ? subnormal : rebiased) | (bits & 0x8000u) << 16);
}

__forceinline__ unsigned short round_to_half(double value) {
  using Word = unsigned long long;
  const Word bits = __builtin_bit_cast(Word, value), size = bits & ~Word(0) >> 1;
  // Adding 2^28 rounds to units of 2^-24, and leaves their number in the low bits.
  const Word subnormal = __builtin_bit_cast(Word, fabs(value) + 0x1p28) & 0x7ff;
  const Word to_even = (size + (Word(1) << 41) - 1 + (size >> 42 & 1) >> 42) - (1008 << 10);
  const Word large = value != value ? 0x7e00 : to_even < 0x7c00 ? to_even : 0x7c00;
  return (fabs(value) < 0x1p-14 ? subnormal : large) | (bits >> 48 & 0x8000);
}

// For a normal `x` near 1, or one that isn't finite or is 0. Only the last product can round.
__forceinline__ double ldexp(double x, int power) {
  const auto two_to = [](long long n) { return __builtin_bit_cast(double, n + 1023 << 52); };
  const int bounded = power < -2044 ? -2044 : power > 2044 ? 2044 : power, half = bounded >> 1;
  return x * two_to(half) * two_to(bounded - half);
}

__forceinline__ float with_highest_nan(float x) {
  return __builtin_bit_cast(float, x == x ? __builtin_bit_cast(unsigned, x) : ~0u >> 1);
}

// The count, which is below 2^52, becomes the fraction of a double. AVX2 has no instruction that
// converts 64-bit integers, so a cast would keep the whole loop from using vectors.
__forceinline__ double over_count(double x, long long whole) {
  const double count = __builtin_bit_cast(double, whole | 0x4330000000000000) - 0x1p52;
  return x / (count == 0 ? __builtin_nan("") : count);
}

template <class Word>
__forceinline__ Word load_cached(const Word* address) {
  return *address;
}

}  // namespace mgreduce
