// Two ways to find the key at a rank and the next, among one slice's keys in shared memory. `Lanes`
// neighbouring threads share a slice, and the whole warp calls each function together.
#pragma once

#include "keys.cuh"
#include "teams.cuh"

namespace mgreduce {

template <class Key>
constexpr Key blank = ~Key(0);  // in place of NaN, and of what doesn't count

template <class Key>
using KeyVector = Array<Key, 16 / sizeof(Key)>;

template <class Key>
struct Pair {
  Key low, high;
};

// Narrows a range of keys by counting those up to a guess. Each rank takes its own search.
template <class T, int Lanes>
struct Search {
  using Order = Ranking<T, true>;
  using Key = typename Order::Rank;
  static constexpr int lanes = Lanes;
  static constexpr bool sorts = false;

  const uint4* vectors;
  int length;

  // Finds the keys at `rank` and after it, among `values` keys that lie from `low` to `high`.
  MG_INLINE Pair<Key> at(int rank, int values, Key low, Key high) const {
    int below = 0, up_to = values;
    int poor = 0, idle = 0;  // steps in a row that left most keys, and steps that left all
    while (true) {
      // The last pass can make up for one key too many or too few, which saves a third of the steps.
      const bool is_open = low < high && up_to > rank + 2 && below < rank;
      if (!true_for_any(all_lanes, is_open)) break;
      if (true_for_any(all_lanes, is_open && idle > 1)) {
        // The range is mostly empty, as with ties or beside an outlier.
        const Pair<Key> ends = ends_within(low, high);
        if (is_open) low = ends.low, high = ends.high;
        idle = 0;
        continue;
      }
      const int before = up_to - below;
      const Key pivot = guess(low, high, quick_ratio(rank - below + 1.5f, before + 1), poor);
      const int count = count_up_to(pivot);
      if (!is_open) continue;
      if (count > rank) {
        high = pivot, up_to = count;
      } else {
        low = pivot + 1, below = count;
      }
      poor = 4 * (up_to - below) > 3 * before ? poor + 1 : 0;
      idle += up_to - below == before;
    }
    const bool from_low = below == rank;
    const auto [first, second, behind] = nearest(from_low ? low : high, from_low ? 1 : -1);
    if (from_low) return {first, second};
    if (up_to == rank + 1) return {first, behind};
    return up_to == rank + 2 ? Pair<Key>{second, first} : Pair<Key>{high, high};
  }

  // Where the rank would lie among evenly spread values, which takes half as many steps as
  // bisecting. After poor steps it moves to the middle, and then bisects the keys, which must end.
  static MG_INLINE Key guess(Key low, Key high, float share, int poor) {
    const float margin = lesser(0.25f * poor, 0.5f);
    share = lesser(greater(share, margin), 1 - margin);
    Key pivot = low + (high - low) / 2;
    if constexpr (is_float<T>) {
      using Real = Either<sizeof(T) == 8, double, float>;
      const Real a = convert<Real>(Order::value(low)), b = convert<Real>(Order::value(high));
      pivot = poor > 3 ? pivot : Order::rank(convert<T>(a + (b - a) * share));
    } else {
      pivot = poor > 3 ? pivot : low + Key(float(high - low) * lesser(share, 0.999f));
    }
    return lesser(greater(pivot, low), Key(high - 1));
  }

  template <class Visit>
  MG_INLINE void for_each_key(Visit&& visit) const {
    const auto some = [&](auto count, const uint4* first) {
      uint4 loaded[decltype(count)::value];
#pragma unroll
      for (int k = 0; k < decltype(count)::value; ++k) loaded[k] = first[k * Lanes];
#pragma unroll
      for (const uint4& vector : loaded) {
#pragma unroll
        for (Key key : bit_cast<KeyVector<Key>>(vector).items) visit(key);
      }
    };
    const uint4* cursor = vectors + (thread_in_block() & (Lanes - 1));
#pragma unroll 1
    for (int rounds = length / (8 * Lanes); rounds > 0; --rounds, cursor += 8 * Lanes) {
      some(Constant<8>{}, cursor);
    }
#pragma unroll 1
    for (; cursor < vectors + length; cursor += Lanes) some(Constant<1>{}, cursor);
  }

  MG_INLINE int count_up_to(Key pivot) const {
    int count = 0;
    for_each_key([&](Key key) { count_if_at_most(count, key, pivot); });
#pragma unroll
    for (int distance = 1; distance < Lanes; distance *= 2) count += exchanged(count, distance);
    return count;
  }

  // Here and in `nearest`, a key on the wrong side wraps round to lie far away.
  MG_INLINE Pair<Key> ends_within(Key low, Key high) const {
    Key over = blank<Key>, under = blank<Key>;
    for_each_key([&](Key key) {
      over = lesser(over, Key(key - low));
      under = lesser(under, Key(high - key));
    });
#pragma unroll
    for (int distance = 1; distance < Lanes; distance *= 2) {
      over = lesser(over, exchanged(over, distance));
      under = lesser(under, exchanged(under, distance));
    }
    return {low + over, high - under};
  }

  struct Nearest {
    Key first, second, behind;
  };

  // The first two keys from `start` on in a direction, 1 or -1, and the first the other way.
  MG_INLINE Nearest nearest(Key start, Key direction) const {
    Nearest gaps{blank<Key>, blank<Key>, 0};
    const auto join = [&](const Nearest& other) {
      const Key second = lesser(gaps.second, other.second);
      gaps = {lesser(gaps.first, other.first), lesser(second, greater(gaps.first, other.first)),
              greater(gaps.behind, other.behind)};
    };
    const Key offset = -start * direction;
    for_each_key([&](Key key) {
      const Key gap = key * direction + offset;
      join({gap, blank<Key>, gap});
    });
#pragma unroll
    for (int distance = 1; distance < Lanes; distance *= 2) join(exchanged(gaps, distance));
    return {start + gaps.first * direction, start + gaps.second * direction,
            start + gaps.behind * direction};
  }
};

// Orders a short slice in registers, `Count` keys to a lane, by a bitonic network. Its cost is the
// same for any number of ranks.
template <class T, int Lanes, int Count>
struct Network {
  using Key = typename Ranking<T, true>::Rank;
  static constexpr int lanes = Lanes, per_vector = 16 / sizeof(Key);
  static constexpr bool sorts = true;

  static MG_INLINE Key at(const uint4* vectors, int rank) {
    const int within = rank % Count;
    const uint4* vector = vectors + within / per_vector * Lanes + rank / Count;
    return reinterpret_cast<const Key*>(vector)[within % per_vector];
  }

  static MG_INLINE void sort(uint4* vectors, bool is_own) {
    const int lane = thread_in_block() & (Lanes - 1);
    Array<uint4, Count / per_vector> held{};
#pragma unroll
    for (int v = 0; v < Count / per_vector; ++v) {
      if (is_own) held[v] = vectors[v * Lanes + lane];
    }
    auto keys = bit_cast<Array<Key, Count>>(held);
    // Each round merges runs of half its size: it compares them mirrored, and then cleans up.
#pragma unroll
    for (int size = 2; size <= Count; size *= 2) {
      within_lane(keys, size - 1);
#pragma unroll
      for (int stride = size / 4; stride > 0; stride /= 2) within_lane(keys, stride);
    }
#pragma unroll 1
    for (int size = 2; size <= Lanes; size *= 2) {
      across_lanes<Count - 1>(keys, size - 1, lane & size / 2);
#pragma unroll 1
      for (int stride = size / 4; stride > 0; stride /= 2) {
        across_lanes<0>(keys, stride, lane & stride);
      }
#pragma unroll
      for (int stride = Count / 2; stride > 0; stride /= 2) within_lane(keys, stride);
    }
    held = bit_cast<decltype(held)>(keys);
#pragma unroll
    for (int v = 0; v < Count / per_vector; ++v) {
      if (is_own) vectors[v * Lanes + lane] = held[v];
    }
  }

  static MG_INLINE void within_lane(Array<Key, Count>& keys, int flipped) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (const int other = i ^ flipped; i < other) {
        const Key least = lesser(keys[i], keys[other]);
        keys[other] = greater(keys[i], keys[other]);
        keys[i] = least;
      }
    }
  }

  template <int Flipped>
  static MG_INLINE void across_lanes(Array<Key, Count>& keys, int distance, bool is_upper) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int other = i ^ Flipped;
      if (i > other) continue;
      const Key for_this = exchanged(keys[other], distance);
      if (i < other) keys[other] = chosen(keys[other], exchanged(keys[i], distance), is_upper);
      keys[i] = chosen(keys[i], for_this, is_upper);
    }
  }

  static MG_INLINE Key chosen(Key a, Key b, bool higher) {
    return higher ? greater(a, b) : lesser(a, b);
  }
};

}  // namespace mgreduce
