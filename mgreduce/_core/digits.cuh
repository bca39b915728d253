// A finder, as in bins.cuh, for one pass of a selection. The twin is in digits.py.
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

// One quantile has two targets, which fit in registers. More are searched for.
template <class Key, bool Two>
struct LaterDigit {
  const u64* prefixes;
  i64 targets, shift, width;

  struct Slice {
    const u64* prefixes;
    Key first, second;
  };

  MG_INLINE void prepare(u64*, int, int) const {}

  MG_INLINE Slice slice_at(i64 offset) const {
    const u64* own = prefixes + (offset >> width);
    return {own, at(own, 0), at(own, 1)};
  }

  static MG_INLINE Key at(const u64* own, int target) {
    return load_cached(reinterpret_cast<const Key*>(own + target));
  }

  template <class Group, int Count, class Read>
  MG_INLINE void find(Group (&groups)[Count], Group none, const u64*, const Slice& slice,
                      Read&& key) const {
    const int bins = 1 << width;
    const auto head = [&](int i) { return Key(key(i)) >> int(shift + width); };
    const auto digit = [&](int i) { return int(key(i) >> int(shift)) & (bins - 1); };
    if constexpr (Two) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const Group second = head(i) == slice.second ? bins + digit(i) : none;
        groups[i] = head(i) == slice.first ? digit(i) : second;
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
