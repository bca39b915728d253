// The kernel for quantiles of slices that fit in shared memory. A block walks memory as reduce.cuh
// does, and leaves its slices' keys there. Then a few lanes find each one's ranks.
#pragma once

#include "order.cuh"
#include "ranks.cuh"
#include "walk.cuh"

namespace mgreduce {

// Takes a fold's place in a walk. An element's index is its place among its slice's keys.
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

    constexpr int vector = 16 / sizeof(Key);
    if constexpr (Width % vector == 0 && Elements::has_whole_tiles) {
      const int first = elements.index(0), next_tile = size > Width ? elements.index(Width) : 0;
      if (int(elements.index(1)) == first + 1 && (first | next_tile) % vector == 0) {
#pragma unroll
        for (int i = 0; i < size; i += vector) {
          KeyVector<Key> some;
#pragma unroll
          for (int k = 0; k < vector; ++k) some[k] = keys[i + k];
          const int place = first + i / Width * (next_tile - first) + i % Width;
          auto* target = reinterpret_cast<uint4*>(state.keys + place);
          if (elements.present(i)) *target = bit_cast<uint4>(some);
        }
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < size; ++i) {
      if (elements.present(i)) state.keys[int(elements.index(i))] = keys[i];
    }
  }
};

template <class Team, class WalkType, template <class> class Table, class QuantilesType,
          class Ranks>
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

  MG_INLINE int slices() const { return Team::teams() * Shape::states; }
  MG_INLINE uint4* vectors_of(int slice) const {
    return reinterpret_cast<uint4*>(shared_words()) + slice * int(spacing);
  }
  MG_INLINE Summary* summaries() const { return reinterpret_cast<Summary*>(vectors_of(slices())); }

  MG_INLINE void run() const {
    load();
    __syncthreads();
    if constexpr (Ranks::sorts) {
      sort_and_pick();
    } else {
      search();
    }
  }

  // Calls body(item, exists) in each team. A team without an item still calls it.
  template <class Body>
  static MG_INLINE void share_out(int items, Body&& body) {
    const int team = thread_in_block() / Ranks::lanes, in_warp = team % (32 / Ranks::lanes);
#pragma unroll 1
    for (int item = team; item - in_warp < items; item += threads_in_block() / Ranks::lanes) {
      body(lesser(item, items - 1), item < items);
    }
  }

  MG_INLINE void search() const {
    share_out(slices() * quantiles.count, [&](int pair, bool exists) {
      const int slice = pair & (slices() - 1), number = pair / slices();
      const Summary summary = summaries()[slice];
      const bool is_wanted = exists && summary.output >= 0;
      const Rank wanted = quantiles.rank(number, summary.values);
      const auto [low, high] = Ranks{vectors_of(slice), int(length)}.at(
          wanted.rank, is_wanted ? summary.values : 0, ~summary.least_flipped, summary.most);
      if (is_wanted && thread_in_block() % Ranks::lanes == 0) {
        quantiles.deliver(number, summary.output, low, high, wanted.share, summary.values,
                          summary.nans);
      }
    });
  }

  MG_INLINE void sort_and_pick() const {
    share_out(slices(), [&](int slice, bool exists) { Ranks::sort(vectors_of(slice), exists); });
    __syncthreads();
    const int pairs = slices() * quantiles.count;
#pragma unroll 1
    for (int pair = thread_in_block(); pair < pairs; pair += threads_in_block()) {
      const int slice = pair & (slices() - 1), number = pair / slices();
      const Summary summary = summaries()[slice];
      if (summary.output < 0) continue;
      const auto [rank, share] = quantiles.rank(number, summary.values);
      const Key low = Ranks::at(vectors_of(slice), rank);
      const Key high = Ranks::at(vectors_of(slice), rank + (share > 0));
      quantiles.deliver(number, summary.output, low, high, share, summary.values, summary.nans);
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
      const bool is_own = has_outputs && (Shape::states == 1 || s >= outputs.repeated[0]);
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
      Summary& summary = summaries()[s * Team::teams() + Team::team()];
      if constexpr (!Ranks::sorts) {
        atomic_max(&summary.least_flipped, Key(~states[s].least));
        atomic_max(&summary.most, states[s].most);
      }
      atomic_add(&summary.values, states[s].values);
      if (states[s].nans) atomic_max(&summary.nans, 1u);
    }
  }
};

}  // namespace mgreduce
