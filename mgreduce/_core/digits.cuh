// Finders, as in bins.cuh, for one pass of a quantile's radix selection. digits.py is the twin.
#pragma once

#include "bins.cuh"

namespace mgreduce {

struct FirstDigit : SameForEverySlice {
  i64 shift;

  MG_INLINE void prepare(u64*, int, int) const {}

  template <class Group, int Count, class Read>
  MG_INLINE void find(Group (&groups)[Count], Group, const u64*, Slice, Read&& key) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) groups[i] = key(i) >> int(shift);
  }
};

// `Held` is the number of prefixes, if they fit in registers. With 0, a binary search finds them.
template <class Key, int Held>
struct LaterDigit {
  const u64* prefixes;
  i64 targets, shift, width;

  struct Slice {
    const u64* prefixes;
    Key held[Held + !Held];
  };

  MG_INLINE void prepare(u64*, int, int) const {}

  MG_INLINE Slice slice_at(i64 offset) const {
    Slice slice{prefixes + (offset >> width)};
#pragma unroll
    for (int target = 0; target < Held; ++target) slice.held[target] = at(slice.prefixes, target);
    return slice;
  }

  static MG_INLINE Key at(const u64* table, int target) {
    return load_cached(reinterpret_cast<const Key*>(table + target));
  }

  template <class Group, int Count, class Read>
  MG_INLINE void find(Group (&groups)[Count], Group none, const u64*, const Slice& slice,
                      Read&& key) const {
    const int bins = 1 << width;
    const auto head = [&](int i) { return Key(key(i)) >> int(shift + width); };
    const auto digit = [&](int i) { return int(key(i) >> int(shift)) & (bins - 1); };
    if constexpr (Held > 0) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        int found = -1;
#pragma unroll
        for (int target = Held - 1; target >= 0; --target) {
          found = head(i) == slice.held[target] ? target : found;
        }
        groups[i] = found * bins + digit(i);  // any negative group is left out
      }
    } else {
      int found[Count] = {};
#pragma unroll 1
      for (int left = targets; left > 1; left -= left / 2) {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          if (at(slice.prefixes, found[i] + left / 2 - 1) < head(i)) found[i] += left / 2;
        }
      }
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        groups[i] = at(slice.prefixes, found[i]) == head(i) ? found[i] * bins + digit(i) : none;
      }
    }
  }
};

}  // namespace mgreduce
