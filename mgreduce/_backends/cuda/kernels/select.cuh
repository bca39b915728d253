// The kernel for quantiles of slices that fit in shared memory. A block walks memory as reduce.cuh
// does, and leaves its slices' keys there. Then a few lanes search each for a rank.
#pragma once

#include "order.cuh"
#include "teams.cuh"
#include "walk.cuh"

namespace mgreduce {

template <class Key>
constexpr Key blank = ~Key(0);  // in place of NaN, and of what doesn't count

template <class Key>
using KeyVector = Array<Key, 16 / sizeof(Key)>;

// Stands for a fold in a walk. An element's index is its place among its slice's keys.
template <class FoldType, class TermType, class T, int Width>
struct Gather {
  using Key = typename Ranking<T, true>::Rank;

  struct StateType {
    Key* keys;
    Key least = blank<Key>, most = 0;
    u32 values = 0, nans = 0;
  };

  FoldType fold;

  template <class Elements>
  MG_INLINE void add(StateType& state, const Elements& elements) const {
    constexpr int size = Elements::size;
    constexpr Key nan = is_float<T> ? Ranking<T, true>::all : blank<Key>;
    const auto nodes = fold.evaluate(elements);
    const typename TermType::template Batch<decltype(nodes)> batch{nodes};
    Key keys[size], most = 0;
#pragma unroll
    for (int i = 0; i < size; ++i) {
      keys[i] = batch.valid(i) ? Key(batch.value(i)) : blank<Key>;
      state.least = lesser(state.least, keys[i]);
      most = greater(most, keys[i]);
    }
    if (most < nan) {
      state.values += size;
      state.most = greater(state.most, most);
    } else {
#pragma unroll
      for (int i = 0; i < size; ++i) {
        const bool is_nan = is_float<T> && keys[i] == nan, counts = batch.valid(i) && !is_nan;
        state.nans |= batch.valid(i) && is_nan;
        state.values += counts;
        state.most = greater(state.most, counts ? keys[i] : 0);
      }
    }

    constexpr int vector = 16 / sizeof(Key), step = Width % vector || size % vector ? 1 : vector;
#pragma unroll
    for (int i = 0; i < size; i += step) {
      if (!elements.present(i)) continue;
      const int place = elements.index(i);
      if constexpr (step > 1) {
        if (place % step == 0 && int(elements.index(i + 1)) == place + 1) {
          KeyVector<Key> some;
#pragma unroll
          for (int k = 0; k < step; ++k) some[k] = keys[i + k];
          *reinterpret_cast<uint4*>(state.keys + place) = bit_cast<uint4>(some);
          continue;
        }
      }
#pragma unroll
      for (int k = 0; k < step; ++k) state.keys[int(elements.index(i + k))] = keys[i + k];
    }
  }
};

// One slice's keys, for `lanes` neighbouring threads. The whole warp calls each function together.
template <class T>
struct Search {
  using Order = Ranking<T, true>;
  using Key = typename Order::Rank;
  // Up to here, ranking every key is quicker than searching.
  static constexpr int most_ranked_vectors = 4;

  const uint4* vectors;
  int length, lanes;

  struct Pair {
    Key low, high;
  };

  template <class Visit>
  MG_INLINE void for_each_key(Visit&& visit) const {
#pragma unroll 4
    for (int i = thread_in_block() & (lanes - 1); i < length; i += lanes) {
      const auto keys = bit_cast<KeyVector<Key>>(uint4(vectors[i]));
#pragma unroll
      for (Key key : keys.items) visit(key);
    }
  }

  MG_INLINE int count_up_to(Key pivot) const {
    int count = 0;
    for_each_key([&](Key key) { count += key <= pivot; });
    for (int distance = 1; distance < lanes; distance *= 2) count += exchanged(count, distance);
    return count;
  }

  // The highest key up to `top`, and the lowest from `bottom` on. The wrong side wraps far away.
  MG_INLINE Pair nearest(Key top, Key bottom) const {
    Key under = blank<Key>, over = blank<Key>;
    for_each_key([&](Key key) {
      under = lesser(under, Key(top - key));
      over = lesser(over, Key(key - bottom));
    });
    for (int distance = 1; distance < lanes; distance *= 2) {
      under = lesser(under, exchanged(under, distance));
      over = lesser(over, exchanged(over, distance));
    }
    return {top - under, bottom + over};
  }

  // The keys at `rank` and after it, among `values` that lie from `low` to `high`.
  MG_INLINE Pair at(int rank, int values, Key low, Key high) const {
    if (length <= most_ranked_vectors && lanes == 1) return by_ranking(rank);
    int below = 0, up_to = values;
    int poor = 0, idle = 0;  // steps in a row that left most keys, and steps that left all
    while (true) {
      const bool is_open = low < high && up_to > rank + 1;
      if (!true_for_any(all_lanes, is_open)) break;
      if (true_for_any(all_lanes, is_open && idle > 1)) {
        // The range is mostly empty, as with ties or beside an outlier.
        const Pair ends = nearest(high, low);
        if (is_open) low = ends.high, high = ends.low;
        idle = 0;
        continue;
      }
      const int before = up_to - below;
      const Key pivot = guess(low, high, quick_ratio(rank + 1 - below, before), poor);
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
    const Pair around = nearest(high, high + 1);
    return up_to > rank + 1 ? Pair{high, high} : around;
  }

  // Where the rank would lie among evenly spread values, which takes half as many steps as
  // bisecting. After poor steps it moves to the middle, and then bisects the keys, which must end.
  static MG_INLINE Key guess(Key low, Key high, float share, int poor) {
    const float margin = lesser(0.25f * poor, 0.5f);
    share = lesser(greater(share, margin), 1 - margin);
    Key pivot = low + (high - low) / 2;
    if (poor > 3) return pivot;
    if constexpr (is_float<T>) {
      using Real = Either<sizeof(T) == 8, double, float>;
      const Real a = convert<Real>(Order::value(low)), b = convert<Real>(Order::value(high));
      pivot = Order::rank(convert<T>(a + (b - a) * share));
    } else {
      pivot = low + Key(float((high - low) / 2) * share) * 2;
    }
    return lesser(greater(pivot, low), Key(high - 1));
  }

  MG_INLINE Pair by_ranking(int rank) const {
    Pair found{blank<Key>, blank<Key>};
#pragma unroll 1
    for (int i = 0; i < length; ++i) {
      const auto own = bit_cast<KeyVector<Key>>(uint4(vectors[i]));
      int counts[16 / sizeof(Key)] = {};
      for_each_key([&](Key key) {
#pragma unroll
        for (int k = 0; k < 16 / int(sizeof(Key)); ++k) counts[k] += key <= own[k];
      });
#pragma unroll
      for (int k = 0; k < 16 / int(sizeof(Key)); ++k) {
        if (counts[k] > rank) found.low = lesser(found.low, own[k]);
        if (counts[k] > rank + 1) found.high = lesser(found.high, own[k]);
      }
    }
    return found;
  }
};

template <class Team, class WalkType, template <class> class Table, class QuantilesType>
struct Select {
  using Shape = typename WalkType::PatchType;
  using Position = typename WalkType::Position;
  using Key = typename QuantilesType::Key;

  struct alignas(8) Summary {
    i64 output;  // or -1
    Key least_flipped, most;
    u32 values, nans;
  };

  QuantilesType quantiles;
  Table<typename WalkType::ChunkType> table;
  i64 pitch_bits;
  typename WalkType::Folding gather;
  i64 shortest;  // of the slices, in keys
  i64 length;    // of the longest, in vectors
  i64 spacing;   // of the slices, in vectors
  i64 lanes;     // that search one

  MG_INLINE int slices() const { return Team::teams() * Shape::states; }
  MG_INLINE uint4* vectors_of(int slice) const {
    return reinterpret_cast<uint4*>(shared_words()) + slice * int(spacing);
  }
  MG_INLINE Summary* summaries() const { return reinterpret_cast<Summary*>(vectors_of(slices())); }

  MG_INLINE void run() const {
    load();
    __syncthreads();
    // Teams take pairs of a slice and a quantile. Those without one keep their warp company.
    const int teams = threads_in_block() / int(lanes), pairs = slices() * quantiles.count;
    const int team = thread_in_block() / int(lanes), in_warp = thread_in_block() % 32 / int(lanes);
#pragma unroll 1
    for (int pair = team; pair - in_warp < pairs; pair += teams) {
      const int slice = pair & (slices() - 1), number = lesser(pair, pairs - 1) / slices();
      const Summary own = summaries()[slice];
      const bool is_wanted = pair < pairs && own.output >= 0;
      const auto [rank, share] = quantiles.rank(number, own.values);
      const Search<typename QuantilesType::Value> search{vectors_of(slice), int(length), int(lanes)};
      const auto [low, high] =
          search.at(rank, is_wanted ? own.values : 0, ~own.least_flipped, own.most);
      if (is_wanted && (thread_in_block() & int(lanes - 1)) == 0) {
        quantiles.deliver(number, own.output, low, high, share, own.values, own.nans);
      }
    }
  }

  MG_INLINE void load() const {
    const auto& place = table.place_of(blockIdx.x);
    const auto& first = table.first_of(place);
    const i64 kept_patch = (blockIdx.x - place.first_block) * Team::teams() + Team::team();
    const bool has_outputs = kept_patch < first.kept_patches;
    const auto outputs = WalkType::locate_outputs(first, kept_patch);

    typename WalkType::StateType states[Shape::states];
#pragma unroll
    for (int s = 0; s < Shape::states; ++s) {
      const int slice = s * Team::teams() + Team::team();
      states[s].keys = reinterpret_cast<Key*>(vectors_of(slice));
      const int end = length * (16 / sizeof(Key));
      for (int i = shortest + Team::lane(); i < end; i += Team::lanes()) {
        states[s].keys[i] = blank<Key>;
      }
      const i64 output = outputs.start.moved(first.kept[0].stride, s).at[Position::output];
      const bool is_own = has_outputs && (Shape::states == 1 || s >= outputs.repeated);
      if (Team::lane() == 0) summaries()[slice] = {is_own ? output : -1};
    }
    __syncthreads();
    if (!has_outputs) return;
    table.visit(place, Team::lanes(), [&](const auto& chunk, i64 begin, i64 end, int step) {
      WalkType::add_chunk(gather, states, chunk, kept_patch, begin + Team::lane(), end, step,
                          int(pitch_bits));
    });
#pragma unroll
    for (int s = 0; s < Shape::states; ++s) {
      Summary& own = summaries()[s * Team::teams() + Team::team()];
      atomic_max(&own.least_flipped, Key(~states[s].least));
      atomic_max(&own.most, states[s].most);
      atomic_add(&own.values, states[s].values);
      if (states[s].nans) atomic_max(&own.nans, 1u);
    }
  }
};

}  // namespace mgreduce
