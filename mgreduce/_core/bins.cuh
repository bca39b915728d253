// Finds each element's group. Whatever the value, a finder gives one of its groups or `none`.
// The twins are in bins.py and groups.py, and cuda/scatter.py writes these structs.
#pragma once

#include "numbers.cuh"

namespace mgreduce {

struct SameForEverySlice {
  struct Slice {};

  MG_INLINE Slice slice_at(i64) const { return {}; }
};

struct IntegerLabels : SameForEverySlice {
  i64 size;

  MG_INLINE void prepare(u64*, int, int) const {}

  template <class Group, int Count, class Read>
  MG_INLINE void find(Group (&groups)[Count], Group none, const u64*, Slice, Read&& label) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const u64 number = label(i);
      groups[i] = number < u64(size) ? Group(number) : none;
    }
  }
};

template <class T, bool InShared>
struct EdgeTable : SameForEverySlice {
  const T* items;
  i64 length;

  MG_INLINE void prepare(u64* shared, int thread, int threads) const {
    for (int i = thread; InShared && i < length; i += threads) {
      reinterpret_cast<T*>(shared)[i] = load_cached(items + i);
    }
  }

  MG_INLINE T at(const u64* shared, u32 i) const {
    return InShared ? reinterpret_cast<const T*>(shared)[i] : load_cached(items + i);
  }
};

// Arithmetic finds the nearest edge, and one comparison the side of it. The table has each bin's
// least value, then the least beyond the last bin, then minus infinity for values far outside.
template <class Real, bool InShared>
struct EvenBins : EdgeTable<Real, InShared> {
  alignas(8) Real low;
  alignas(8) Real scale;

  template <class Group, int Count, class Read>
  MG_INLINE void find(Group (&groups)[Count], Group none, const u64* shared,
                      SameForEverySlice::Slice, Read&& value) const {
    using Bits = Either<same<Real, float>, u32, u64>;
    // Adding it rounds to a whole number, which is left in the low bits.
    constexpr Real rounder = same<Real, float> ? 0x1.8p23 : 0x1.8p52;
    const u32 far = this->length - 1;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Real x = value(i), rounded = (x - low) * scale + rounder;
      const u32 nearest = lesser(bit_cast<Bits>(rounded) - bit_cast<Bits>(rounder), Bits(far));
      const u32 bin = nearest - (x < this->at(shared, nearest));
      groups[i] = bin < far - 1 ? Group(bin) : none;
    }
  }
};

// Searches a binary tree of the inner edges, from item 1 on and filled up with the largest T. It
// lies level by level, so that a warp's lanes meet in few banks of shared memory.
template <class T, bool InShared>
struct SearchedBins : EdgeTable<T, InShared> {
  alignas(8) T low;
  alignas(8) T high;
  i64 last;

  template <class Group, int Count, class Read>
  MG_INLINE void find(Group (&groups)[Count], Group none, const u64* shared,
                      SameForEverySlice::Slice, Read&& value) const {
    const u32 leaves = this->length;
    u32 nodes[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) nodes[i] = 1;
#pragma unroll 1
    for (u32 width = 1; width < leaves; width *= 2) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        nodes[i] = 2 * nodes[i] + (value(i) >= this->at(shared, nodes[i]));
      }
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const bool inside = (value(i) >= low) & (value(i) <= high);
      groups[i] = inside ? Group(lesser(nodes[i] - leaves, u32(last))) : none;
    }
  }
};

}  // namespace mgreduce
