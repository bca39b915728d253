// Everything that only a GPU can do. The host emulation replaces this file and no other.
#pragma once

namespace mgreduce {

__device__ inline float widen_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short round_to_half(double value) {
  unsigned short bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
  return bits;
}

// Loads data that no other load will ask for again.
template <class Word>
__device__ inline Word load_once(const Word* address) {
  return __ldcs(address);
}

// Loads data whose neighbours later loads will find in the L1 cache.
template <class Word>
__device__ inline Word load_cached(const Word* address) {
  return __ldg(address);
}

// Evicting results early is 8% faster on an H100 when they are a third of the input.
template <class Word>
__device__ inline void store(Word* address, Word word) {
  __stcs(address, word);
}

// Stores data that stays in the L2 cache, where a neighbouring warp can fill the rest of its sector.
template <class Word>
__device__ inline void store_cached(Word* address, Word word) {
  *address = word;
}

// Returns its argument, but hides the value from the compiler's optimizer.
__device__ inline long long unforeseen(long long number) {
  asm volatile("" : "+l"(number));
  return number;
}

// Lets a warp pick one of two equivalent paths together, so that it doesn't run both.
__device__ inline bool true_across_warp(bool condition) {
  return __all_sync(__activemask(), condition);
}

// Any NaN becomes 0x7fffffff, as in every float32 operation on a GPU, and nothing else changes.
__device__ inline float with_highest_nan(float x) {
  asm("add.rn.f32 %0, %0, 0f80000000;" : "+f"(x));
  return x;
}

// The word that starts `phase` bytes into two neighbouring ones.
__device__ inline unsigned word_from(unsigned low, unsigned high, unsigned phase) {
  asm("prmt.b32.f4e %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(phase));
  return low;
}

// Extracts a byte or half a word. The compiler's own code takes up to three instructions, and then
// goes on in 16 bits, which a GPU has to widen again at every step.
template <int Size, bool Signed>
__device__ inline int extended_part(unsigned word, int number) {
  const int top = Size * number + Size - 1, fill = Signed ? 8 + top : 4;
  const int selector = Size == 1 ? number + fill * 0x1110 : 2 * number + top * 0x10 + fill * 0x1100;
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(selector));
  return word;
}

// A mask of the lowest `count` bits: all from a `count` of 32 on, and none below 1.
__device__ inline unsigned lowest_bits(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }

// Whether this block is the last of `blocks` to arrive. All its threads must call this. The last
// block sees what all the others wrote before they arrived, and leaves the ticket at zero again.
__device__ inline bool arrives_last(unsigned* ticket, unsigned blocks) {
  __syncthreads();
  bool is_last = false;
  if ((threadIdx.x | threadIdx.y | threadIdx.z) == 0) {
    unsigned before;
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(ticket), "r"(blocks - 1)
                 : "memory");
    is_last = before == blocks - 1;
  }
  return __syncthreads_or(is_last);
}

// The compiler's own code takes three instructions, each of which waits for the last.
__device__ inline void count_if_at_most(int& count, unsigned key, unsigned pivot) {
  asm("{ .reg .u32 gap; sub.cc.u32 gap, %2, %1; subc.s32 %0, %0, -1; }"
      : "+r"(count)
      : "r"(key), "r"(pivot));
}

__device__ inline void count_if_at_most(int& count, unsigned long long key,
                                        unsigned long long pivot) {
  asm("{ .reg .u64 gap; sub.cc.u64 gap, %2, %1; subc.s32 %0, %0, -1; }"
      : "+r"(count)
      : "l"(key), "l"(pivot));
}

// Shifts a bit in from the right, which is set if `key` is at most `pivot`.
__device__ inline void mark_if_at_most(unsigned& bits, unsigned key, unsigned pivot) {
  asm("{ .reg .u32 gap; sub.cc.u32 gap, %2, %1; subc.u32 %0, %0, %3; }"
      : "+r"(bits)
      : "r"(key), "r"(pivot), "r"(~bits));
}

__device__ inline void mark_if_at_most(unsigned& bits, unsigned long long key,
                                       unsigned long long pivot) {
  asm("{ .reg .u64 gap; sub.cc.u64 gap, %2, %1; subc.u32 %0, %0, %3; }"
      : "+r"(bits)
      : "l"(key), "l"(pivot), "r"(~bits));
}

// Divides roughly, which is enough for a guess.
__device__ inline float quick_ratio(float x, float y) { return __fdividef(x, y); }

// x / count for a whole number, rounded as a division is, or NaN for 0. The compiler's own division
// branches for the divisors that a count can't be, which keeps it from overlapping with the next.
__device__ inline double over_count(double x, long long whole) {
  const double count = double(whole);
  double inverse;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(inverse) : "d"(count));
  const double error = fma(-count, inverse, 1.0);
  inverse = fma(inverse, fma(error, error, error), inverse);
  inverse = fma(inverse, fma(-count, inverse, 1.0), inverse);
  const double rough = x * inverse, rest = fma(-count, rough, x);
  return rest == rest ? fma(rest, inverse, rough) : rough;
}

__device__ inline unsigned active_lanes() { return __activemask(); }

__device__ inline void converge(unsigned lanes) { __syncwarp(lanes); }

// All the warp's lanes must call this, and then see what the others wrote to shared memory.
__device__ inline void await_warp() { __syncwarp(); }

__device__ inline bool true_for_any(unsigned lanes, bool condition) {
  return __any_sync(lanes, condition);
}

// All the block's threads must call this.
__device__ inline bool true_for_any_in_block(bool condition) { return __syncthreads_or(condition); }

__device__ inline unsigned long long* shared_words() {
  extern __shared__ __align__(16) unsigned long long words[];
  return words;
}

// Tells the compiler that an address is in global memory, so that it avoids generic instructions.
template <class T>
__device__ inline T* global_address(long long address) {
  T* pointer = reinterpret_cast<T*>(address);
  __builtin_assume(__isGlobal(pointer));  // NVRTC 13.0 hangs on __cvta_global_to_generic
  return pointer;
}

// Returns the word's earlier value.
template <class T>
__device__ inline T atomic_add(T* address, T amount) {
  return atomicAdd(address, amount);
}

template <class T>
__device__ inline void atomic_max(T* address, T value) {
  atomicMax(address, value);
}

__device__ inline unsigned atomic_exchange(unsigned* address, unsigned word) {
  return atomicExch(address, word);
}

// Writes `key` if the word is 0, and returns what the word then holds.
__device__ inline unsigned long long claim(unsigned long long* address, unsigned long long key) {
  const unsigned long long before = atomicCAS(address, 0ull, key);
  return before ? before : key;
}

// Loads or stores words that other threads write too.
template <bool InShared, class Word>
__device__ inline Word load_fresh(const Word* address) {
  if constexpr (InShared) {
    return *static_cast<const volatile Word*>(address);
  } else {
    return __ldcg(address);
  }
}

template <bool InShared, class Word>
__device__ inline void store_fresh(Word* address, Word word) {
  if constexpr (InShared) {
    *static_cast<volatile Word*>(address) = word;
  } else {
    __stcg(address, word);
  }
}

template <bool InShared>
__device__ inline bool try_lock(unsigned* lock) {
  unsigned before;
  if constexpr (InShared) {
    asm volatile("atom.acquire.cta.shared.exch.b32 %0, [%1], 1;"
                 : "=r"(before)
                 : "r"(unsigned(__cvta_generic_to_shared(lock)))
                 : "memory");
  } else {
    asm volatile("atom.acquire.gpu.exch.b32 %0, [%1], 1;" : "=r"(before) : "l"(lock) : "memory");
  }
  return before == 0;
}

template <bool InShared>
__device__ inline void unlock(unsigned* lock) {
  if constexpr (InShared) {
    asm volatile("{ .reg .b32 before; atom.release.cta.shared.exch.b32 before, [%0], 0; }"
                 :
                 : "r"(unsigned(__cvta_generic_to_shared(lock)))
                 : "memory");
  } else {
    asm volatile("st.release.gpu.b32 [%0], 0;" : : "l"(lock) : "memory");
  }
}

}  // namespace mgreduce
