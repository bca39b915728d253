// The kernel: walk, merge the lanes, deliver. Its template arguments make it a row or a column
// kernel, and it knows no statistic.
#pragma once

#include "sink.cuh"
#include "teams.cuh"
#include "walk.cuh"

namespace mgreduce {

// Where the splits of a launch meet, so that it needs no second one. The last to finish merges them
// all, in the order of their numbers.
struct Meeting {
  i64 states;   // for each block, split, team and state. With 0, each split delivers its own
  i64 tickets;  // for each block: how many splits have finished. Zero between launches
};

template <class Team, class WalkType, template <class> class Table, class SinkType>
struct Reduce {
  using Shape = typename WalkType::PatchType;
  using Position = typename WalkType::Position;
  using Folding = typename WalkType::Folding;
  using Settled = typename Folding::Settled;

  Meeting meeting;
  SinkType sink;
  Table<typename WalkType::ChunkType> table;
  i64 pitch_bits;
  Folding fold;

  // blockIdx.x picks outputs. blockIdx.y picks a split: a share of the reduced axes.
  MG_INLINE void run() const {
    const auto& place = table.place_of(blockIdx.x);
    const auto& first = table.first_of(place);
    const i64 kept_patch = (blockIdx.x - place.first_block) * Team::teams() + Team::team();
    const bool has_outputs = kept_patch < first.kept_patches;

    typename WalkType::StateType running[Shape::states] = {};
    if constexpr (Folding::adds_once) {
      if (!has_outputs) return;
      auto outputs = WalkType::locate_outputs(first, kept_patch);
      outputs.start = table.based(outputs.start);
      WalkType::add_only_patch(fold, running, first, outputs);
      deliver(running, first, outputs, 0);
    } else {
      if (has_outputs) {
        table.visit(place, Team::lanes(), [&](const auto& chunk, i64 begin, i64 end, int step) {
          WalkType::add_chunk(fold, running, chunk, kept_patch, begin + Team::lane(), end, step,
                              int(pitch_bits));
        });
      }
      Settled states[Shape::states];
#pragma unroll
      for (int s = 0; s < Shape::states; ++s) states[s] = Folding::settled(running[s]);
#pragma unroll 1
      for (bool has_met = !meeting.states;; has_met = true) {
        Team::template merge_lanes<Shape::states>(states);
        if (has_met) break;
        if (!meet(states)) return;
      }
      if (!has_outputs || Team::lane() != 0) return;
      deliver(states, first, WalkType::locate_outputs(first, kept_patch),
              meeting.states ? 0 : blockIdx.y);
    }
  }

  // Whether this split is the last. Its lanes then hold the states of all the splits between them.
  MG_INLINE bool meet(Settled* states) const {
    constexpr int count = Shape::states, words = sizeof(Settled) / 8;
    const auto words_of = [&](int split) {
      const i64 team = (i64(blockIdx.x) * gridDim.y + split) * Team::teams() + Team::team();
      return global_address<u64>(meeting.states) + team * count * words;
    };
    if (Team::lane() == 0) {
#pragma unroll
      for (int i = 0; i < count * words; ++i) {
        const auto state_words = bit_cast<Array<u64, words>>(states[i / words]);
        store_fresh<false>(words_of(blockIdx.y) + i, state_words[i % words]);
      }
    }
    if (!arrives_last(global_address<u32>(meeting.tickets) + blockIdx.x, gridDim.y)) return false;

#pragma unroll
    for (int s = 0; s < count; ++s) states[s] = {};
    constexpr int in_flight = count * words <= 4 ? 4 : 1;
#pragma unroll 1
    for (int first = Team::lane(); first < int(gridDim.y); first += in_flight * Team::lanes()) {
#pragma unroll
      for (int i = 0; i < in_flight * count; ++i) {
        const int split = first + i / count * Team::lanes(), s = i % count;
        Array<u64, words> theirs{};
#pragma unroll
        for (int w = 0; w < words; ++w) {
          if (split < int(gridDim.y)) theirs[w] = load_fresh<false>(words_of(split) + s * words + w);
        }
        merge(states[s], bit_cast<Settled>(theirs));
      }
    }
    return true;
  }

  MG_INLINE void deliver(const Settled* states, const typename WalkType::ChunkType& chunk,
                         const typename WalkType::Outputs& outputs, int split) const {
    constexpr int count = Shape::states_per_tile;
#pragma unroll
    for (int o = 0; o < Shape::outs; ++o) {
      if (o > 0 && outputs.repeated[o] >= Shape::kept_width) break;
      const i64 offset = outputs.start.moved(outputs.offsets[o], 1).at[Position::output];
      sink.template deliver<count, Folding::adds_once>(states + o * count, offset, WalkType::output_stride(chunk),
                                   Shape::kept_width > 1 ? outputs.repeated[o] : 0, split);
    }
  }
};

}  // namespace mgreduce
