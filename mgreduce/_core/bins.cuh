// A *finder* is a struct that gives each element one of its groups or `none`, whatever the value.
// The twins are in bins.py and groups.py, and cuda/scatter.py writes these structs.
#pragma once

#include "numbers.cuh"

namespace mgreduce {

// What a finder reads of an element: the value of one node, or a tuple of several.
template <int... Numbers>
struct LabelNodes {
  template <class Nodes>
  static MG_INLINE auto of(const Nodes& nodes, int i) {
    if constexpr (sizeof...(Numbers) == 1) {
      return (nodes.template node<Numbers>(i), ...);
    } else {
      return Tuple<typename Nodes::template Value<Numbers>...>{
          {{nodes.template node<Numbers>(i)}...}};
    }
  }
};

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

  MG_INLINE i64 size() const { return this->length - 2; }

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

// Even bins of short integers, if a line in fixed point is known to give every one its bin.
struct WholeBins : SameForEverySlice {
  u32 stretch, start, span, slope, last;
  u64 offset;

  MG_INLINE void prepare(u64*, int, int) const {}

  template <class Group, int Count, class Read>
  MG_INLINE void find(Group (&groups)[Count], Group none, const u64*, Slice, Read&& value) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const u32 rise = value(i) * stretch - start;
      const u32 bin = (u64(rise) * slope + offset) >> 32;
      groups[i] = rise <= span ? Group(lesser(bin, last)) : none;
    }
  }
};

// Searches a binary tree of the inner edges, whose root is item 1, padded with the largest T. It is
// stored level by level, so that a warp's lanes cause few bank conflicts in shared memory.
template <class T, bool InShared>
struct SearchedBins : EdgeTable<T, InShared> {
  alignas(8) T low;
  alignas(8) T high;
  i64 last;

  MG_INLINE i64 size() const { return last + 1; }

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

// The cells of a grid, in C order, with a finder of bins for each coordinate. Their tables lie one
// after another, and in place of its table's address each part holds the offset in words.
template <class... Parts>
struct JointBins : SameForEverySlice {
  const u64* tables;
  Tuple<Parts...> parts;

  template <class Body>
  MG_INLINE void each_part(Body&& body) const {
    static_for<sizeof...(Parts)>([&](auto number) {
      auto part = get<decltype(number)::value>(parts);
      const i64 offset = bit_cast<i64>(part.items);
      part.items = reinterpret_cast<decltype(part.items)>(tables + offset);
      body(number, part, int(offset));
    });
  }

  MG_INLINE void prepare(u64* shared, int thread, int threads) const {
    each_part(
        [&](auto, const auto& part, int offset) { part.prepare(shared + offset, thread, threads); });
  }

  template <class Group, int Count, class Read>
  MG_INLINE void find(Group (&groups)[Count], Group none, const u64* shared, Slice slice,
                      Read&& point) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) groups[i] = 0;
    each_part([&](auto number, const auto& part, int offset) {
      Group bins[Count];
      part.find(bins, Group(-1), shared + offset, slice,
                [&](int i) { return get<decltype(number)::value>(point(i)); });
      const Group size = part.size();
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        groups[i] = (groups[i] | bins[i]) < 0 ? -1 : groups[i] * size + bins[i];
      }
    });
#pragma unroll
    for (int i = 0; i < Count; ++i) groups[i] = groups[i] < 0 ? none : groups[i];
  }
};

}  // namespace mgreduce
