// Finds each element's group. A finder gives -1 for none, and otherwise less than `size`, whatever
// the value. The twins are in bins.py and groups.py, and cuda/scatter.py writes these structs.
#pragma once

#include "numbers.cuh"

namespace mgreduce {

struct IntegerLabels {
  i64 size;

  MG_INLINE void prepare(u64*, int, int) const {}

  template <class Group, int Count, class Read>
  MG_INLINE void find(Group (&groups)[Count], const u64*, Read&& label) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const u64 own = label(i);
      groups[i] = own < u64(size) ? Group(own) : -1;
    }
  }
};

// Guesses by arithmetic, and reads an edge only where the guess lies within `margin` of one.
template <class Real>
struct EvenBins {
  const Real* edges;  // the lower ones, then infinity
  alignas(8) Real low;
  alignas(8) Real high;
  alignas(8) Real scale;
  alignas(8) Real margin;

  MG_INLINE void prepare(u64*, int, int) const {}

  template <class Group, int Count, class Read>
  MG_INLINE void find(Group (&groups)[Count], const u64*, Read&& value) const {
    // Adding it rounds to a whole number, which is left in the low bits.
    constexpr Real rounder = same<Real, float> ? 0x1.8p23 : 0x1.8p52;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Real x = value(i), guess = (x - low) * scale, rounded = guess + rounder;
      const Real past = guess - (rounded - rounder);
      const int nearest = bit_cast<Either<same<Real, float>, u32, u64>>(rounded) & 0x3fffff;
      const bool inside = (x >= low) & (x <= high);
      bool below = past < 0;
      if (inside & (past <= margin) & (past >= -margin)) below = x < load_cached(edges + nearest);
      groups[i] = inside ? nearest - below : -1;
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
  MG_INLINE void find(Group (&groups)[Count], const u64* shared, Read&& value) const {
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
      groups[i] = inside ? Group(lesser(nodes[i] - (1u << levels), u32(last))) : -1;
    }
  }
};

}  // namespace mgreduce
