// The kernel: walk, merge the lanes, deliver. Its template arguments make it a row or a column
// kernel, and it knows no statistic.
#pragma once

#include "sink.cuh"
#include "teams.cuh"
#include "walk.cuh"

namespace mgreduce {

template <class Team, class WalkType, template <class> class Table, class SinkType>
struct Reduce {
  using Shape = typename WalkType::PatchType;
  using Position = typename WalkType::Position;

  SinkType sink;
  Table<typename WalkType::ChunkType> table;
  i64 pitch_bits;
  typename WalkType::Folding fold;

  // blockIdx.x picks outputs. blockIdx.y picks a split: a share of the reduced axes.
  MG_INLINE void run() const {
    const auto& place = table.place_of(blockIdx.x);
    const auto& first = table.first_of(place);
    const i64 kept_patch = (blockIdx.x - place.first_block) * Team::teams() + Team::team();
    const bool has_outputs = kept_patch < first.kept_patches;

    typename WalkType::StateType states[Shape::states] = {};
    if (has_outputs) {
      table.visit(place, Team::lanes(), [&](const auto& chunk, i64 begin, i64 end, int step) {
        WalkType::add_chunk(fold, states, chunk, kept_patch, begin + Team::lane(), end, step,
                            int(pitch_bits));
      });
    }
    Team::template merge_lanes<Shape::states>(states);
    if (!has_outputs || Team::lane() != 0) return;

    const auto outputs = WalkType::locate_outputs(first, kept_patch);
#pragma unroll
    for (int o = 0; o < Shape::outs; ++o) {
      if (o >= outputs.count) break;
      sink.template deliver<Shape::kept_width>(
          states + o * Shape::kept_width,
          outputs.start.moved(outputs.per_out, o).at[Position::output],
          first.kept[0].stride.at[Position::output], Shape::kept_width > 1 ? outputs.repeated : 0,
          blockIdx.y);
    }
  }
};

}  // namespace mgreduce
