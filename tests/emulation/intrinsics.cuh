// Stands in for the package's intrinsics.cuh and for CUDA itself, so that g++ runs the kernels.
// Every access to global memory is checked for bounds and alignment.
#pragma once

#include "scheduler.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)

struct uint4 {
  unsigned x, y, z, w;
};

extern "C" {
void* memcpy(void*, const void*, unsigned long);
double fma(double, double, double);
double ldexp(double, int);
double frexp(double, int*);
#define ONE(name) double name(double); float name##f(float);
#define TWO(name) double name(double, double);
ONE(fabs) ONE(floor) ONE(ceil) ONE(trunc) ONE(rint) ONE(sqrt) ONE(cbrt) ONE(exp) ONE(exp2)
ONE(expm1) ONE(log) ONE(log2) ONE(log10) ONE(log1p) ONE(sin) ONE(cos) ONE(tan) ONE(asin) ONE(acos)
ONE(atan) ONE(sinh) ONE(cosh) ONE(tanh) ONE(asinh) ONE(acosh) ONE(atanh)
TWO(pow) TWO(atan2) TWO(fmod) TWO(hypot) TWO(copysign)
}

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }

inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

inline unsigned __shfl_xor_sync(unsigned, unsigned word, int lanes) {
  return emulation::exchange(word, lanes);
}

inline void __syncthreads() { emulation::barrier(); }

namespace mgreduce {

inline float widen_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

inline unsigned short round_to_half(double value) {
  return __builtin_bit_cast(unsigned short, static_cast<_Float16>(value));
}

template <class Word>
Word load_once(const Word* address) {
  Word word{};
  if (emulation::may_read(address, sizeof(Word))) memcpy(&word, address, sizeof(Word));
  return word;
}

template <class Word>
Word load_cached(const Word* address) {
  return load_once(address);
}

template <class Word>
void store(Word* address, Word word) {
  if (emulation::may_access(address, sizeof(Word))) memcpy(address, &word, sizeof(Word));
}

template <class Word>
void store_cached(Word* address, Word word) {
  store(address, word);
}

inline long long unforeseen(long long number) { return number; }

// On a GPU another lane can force the checked path, so some blocks always take it here.
inline bool true_across_warp(bool condition) { return condition && blockIdx.x % 3 != 1; }

inline unsigned active_lanes() { return 1; }
inline void converge(unsigned) {}
template <class Key>
void count_if_at_most(int& count, Key key, Key pivot) {
  count += key <= pivot;
}

template <class Key>
void mark_if_at_most(unsigned& bits, Key key, Key pivot) {
  bits = 2 * bits + (key <= pivot);
}

inline float with_highest_nan(float x) { return x == x ? x : __builtin_bit_cast(float, ~0u >> 1); }

inline float quick_ratio(float x, float y) { return x / y; }

inline double over_count(double x, long long count) {
  return x / (count == 0 ? __builtin_nan("") : count);
}

inline bool true_for_any(unsigned lanes, bool condition) {
  for (int lane = 1; lanes != 1 && lane < 32; lane *= 2) {
    condition |= emulation::exchange(condition, lane);
  }
  return condition;
}

inline bool true_for_any_in_block(bool condition) {
  static bool found;
  emulation::barrier();
  found = false;
  emulation::barrier();
  found |= condition;
  emulation::barrier();
  return found;
}

inline void await_warp() { true_for_any(~0u, false); }

inline unsigned long long* shared_words() { return emulation::shared_memory(); }

template <class T>
T* global_address(long long address) {
  return reinterpret_cast<T*>(address);
}

// A fiber runs until it waits, so every update is atomic. Only a real GPU can show a race here.
template <class T, class Change>
T update(T* address, Change change) {
  if (!emulation::may_update(address, sizeof(T))) return T{};
  const T before = *address;
  *address = change(before);
  return before;
}

template <class T>
T atomic_add(T* address, T amount) {
  return update(address, [&](T before) { return before + amount; });
}

template <class T>
void atomic_max(T* address, T value) {
  update(address, [&](T before) { return before < value ? value : before; });
}

inline unsigned atomic_exchange(unsigned* address, unsigned word) {
  return update(address, [&](auto) { return word; });
}

inline unsigned long long claim(unsigned long long* address, unsigned long long key) {
  const auto before = update(address, [&](auto held) { return held ? held : key; });
  return before ? before : key;
}

template <bool InShared, class Word>
Word load_fresh(Word* address) {
  return update(address, [](auto held) { return held; });
}

template <bool InShared, class Word>
void store_fresh(Word* address, Word word) {
  update(address, [&](auto) { return word; });
}

inline unsigned word_from(unsigned low, unsigned high, unsigned phase) {
  return (static_cast<unsigned long long>(high) << 32 | low) >> phase % 4 * 8;
}

template <int Size, bool Signed>
int extended_part(unsigned word, int number) {
  word <<= 32 - 8 * Size * (number + 1);
  return Signed ? int(word) >> (32 - 8 * Size) : word >> (32 - 8 * Size);
}

inline unsigned lowest_bits(int count) { return count < 1 ? 0 : count < 32 ? ~(~0u << count) : ~0u; }

inline bool arrives_last(unsigned* ticket, unsigned blocks) {
  static bool is_last;
  emulation::barrier();
  if ((threadIdx.x | threadIdx.y | threadIdx.z) == 0) {
    is_last = update(ticket, [&](auto held) { return (held + 1) % blocks; }) == blocks - 1;
  }
  emulation::barrier();
  return is_last;
}

template <bool InShared>
bool try_lock(unsigned* lock) {
  if (update(lock, [](auto) { return 1u; })) emulation::fail("a lock that was never free");
  return true;
}

template <bool InShared>
void unlock(unsigned* lock) {
  update(lock, [](auto) { return 0u; });
}

}  // namespace mgreduce
