// Finds each element's group. Whatever the value, a finder gives one of its groups or `none`.
// The twins are in bins.py and groups.py, and cuda/scatter.py writes these structs.
#pragma once

#include "numbers.cuh"

namespace mgreduce {

struct IntegerLabels {
  i64 size;

  MG_INLINE void prepare(u64*, int, int) const {}

  template <class Group, int Count, class Read>
  MG_INLINE void find(Group (&groups)[Count], Group none, const u64*, Read&& label) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const u64 own = label(i);
      groups[i] = own < u64(size) ? Group(own) : none;
    }
  }
};

// Guesses by arithmetic, and reads edges only if some guess lies within `margin` of one.
template <class Real>
struct EvenBins {
  const Real* edges;  // the lower ones, then infinity
  alignas(8) Real low;
  alignas(8) Real high;
  alignas(8) Real scale;
  alignas(8) Real margin;
  i64 count;

  MG_INLINE void prepare(u64*, int, int) const {}

  template <class Group, int Count, class Read>
  MG_INLINE void find(Group (&groups)[Count], Group none, const u64*, Read&& value) const {
    using Bits = Either<same<Real, float>, u32, u64>;
    // Adding it rounds to a whole number, which is left in the low bits.
    constexpr Real rounder = same<Real, float> ? 0x1.8p23 : 0x1.8p52;
    bool is_doubtful = false;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Real place = (value(i) - low) * scale, rounded = place + rounder;
      const Real past = place - (rounded - rounder);
      const Bits is_below = bit_cast<Bits>(past) >> (8 * sizeof(Bits) - 1);
      // A value far outside, or NaN, gives a huge number.
      const Bits bin = bit_cast<Bits>(rounded) - bit_cast<Bits>(rounder) - is_below;
      groups[i] = bin < Bits(count) ? Group(bin) : none;
      is_doubtful |= (same<Real, float> ? fabsf(past) : Real(fabs(past))) <= margin;
    }
    if (!is_doubtful) return;
    const Real second = load_cached(edges + 1);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Real x = value(i);
      const u32 near = groups[i] != none ? u32(groups[i]) : x < second ? 0 : u32(count) - 1;
      const int step = (x >= load_cached(edges + near + 1)) - (x < load_cached(edges + near));
      groups[i] = (x >= low) & (x <= high) ? Group(near + step) : none;
    }
  }
};

// Searches a binary tree of the inner edges. It lies level by level, so that a warp's lanes meet
// in few banks of shared memory.
template <class T, bool InShared>
struct SearchedBins {
  const T* tree;  // from item 1 on, filled up with the largest T
  alignas(8) T low;
  alignas(8) T high;
  i64 last, levels;

  MG_INLINE void prepare(u64* shared, int thread, int threads) const {
    if constexpr (InShared) {
      for (int i = thread; i < 1 << levels; i += threads) {
        reinterpret_cast<T*>(shared)[i] = load_cached(tree + i);
      }
    }
  }

  template <class Group, int Count, class Read>
  MG_INLINE void find(Group (&groups)[Count], Group none, const u64* shared, Read&& value) const {
    u32 nodes[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) nodes[i] = 1;
#pragma unroll 1
    for (int level = 0; level < levels; ++level) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const T edge =
            InShared ? reinterpret_cast<const T*>(shared)[nodes[i]] : load_cached(tree + nodes[i]);
        nodes[i] = 2 * nodes[i] + (value(i) >= edge);
      }
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const bool inside = (value(i) >= low) & (value(i) <= high);
      groups[i] = inside ? Group(lesser(nodes[i] - (1u << levels), u32(last))) : none;
    }
  }
};

}  // namespace mgreduce
