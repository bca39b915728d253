// The fold by label: vector instructions find each element's state in the partial, and then each
// element, or each run of them, is added to it. It knows no statistic.
#pragma once

#include "walk.h"
#include "weights.h"
#include "digits.cuh"

namespace mgreduce {

// A finder, as in bins.cuh, for values so narrow that a table holds the group of each.
template <class Bits>
struct LookedUp : SameForEverySlice {
  const int* items;

  template <int Count, class Read>
  MG_INLINE void find(int (&groups)[Count], int, const u64*, Slice, Read&& value) const {
    for (int i = 0; i < Count; ++i) groups[i] = items[bit_cast<Bits>(value(i))];
  }
};

template <class PieceType, class FoldType, bool Carries, class Label, class Finder>
struct LaneScatter {
  using WalkType = Walk<PieceType>;
  using State = typename FoldType::StateType;
  using TileType = typename PieceType::TileType;
  using One = typename TileType::template Elements<1, true>;
  static constexpr int width = PieceType::width, run_length = 8, none = -1;

  State *partial, *carries;  // which lie alike
  i64 group_stride;
  i64 exceeds_cache;
  i64 strays;        // the group for elements that have none, or `none`
  const u64* table;  // the finder's
  Finder finder;
  FoldType fold;

  MG_INLINE void run(const WalkType& walk) const {
    typename PieceType::Copies copies;
    // Elements of no group go here, since a branch for each would often be mispredicted.
    State spare[width] = {};
    auto unit = walk.units();
    do {
      walk.each_tile(unit, 1, copies, [&](TileType tile, Frame frame, bool) {
        const i64 output = unit.position.output();
        for (int row = 0; row < frame.rows; ++row, tile.drop_row()) {
          const int lanes = frame.lanes_in(row);
          for (int first = 0; first < lanes; first += width) {
            const i64* columns = walk.nest().outputs.offsets + frame.first + first;
            const int count = lesser(lanes - first, width);
            tile.template prefetch<1, true>(first);
            alignas(line_bytes) int groups[width];
            find(groups, tile, first, count, output, walk.nest().columns == 1 ? nullptr : columns);
            alignas(line_bytes) State* states[width];
            if (locate(states, groups, partial + output, columns, spare)) {
              add(states, spare, tile, first, count);
            }
          }
        }
      });
    } while (unit.advance());
  }

  // `columns` is null if every lane is of the same slice.
  MG_INLINE void find(int (&groups)[width], const TileType tile, int first, int count, i64 output,
                      const i64* columns) const {
    const FoldType local_fold = fold;
    const Finder local_finder = finder;
    const auto label_at = [&](i64 lane) {
      const One one(tile, first + lane);
      return Label::of(local_fold.evaluate(one), 0);
    };
    if (same<typename Finder::Slice, SameForEverySlice::Slice> || !columns) {
      local_finder.find(groups, none, table, local_finder.slice_at(output), label_at);
      return;
    }
    for (int lane = 0; lane < width; ++lane) {
      int group[1] = {none};
      if (lane < count) {
        const auto slice = local_finder.slice_at(output + columns[lane]);
        local_finder.find(group, none, table, slice, [&](int) { return label_at(lane); });
      }
      groups[lane] = group[0];
    }
  }

  // Gives false if no element has a group, as is usual in the later passes of a selection.
  MG_INLINE bool locate(State** states, const int* groups, State* start, const i64* columns,
                        State* spare) const {
    const int otherwise = strays;
    if constexpr (!same<typename Finder::Slice, SameForEverySlice::Slice>) {
      int all = otherwise;
      for (int lane = 0; lane < width; ++lane) all &= groups[lane];
      if (all < 0) return false;
    }
    const i64 stride = group_stride;
    side_by_side<width>(0, [&](i64 lane) {
      const int group = groups[lane] < 0 ? otherwise : groups[lane];
      State* of_group = start + columns[lane] + group * stride;
      states[lane] = group < 0 ? spare + lane : of_group;
    });
    return true;
  }

  MG_INLINE void add(State* const* states, const State* spare, const TileType tile, int first,
                     int count) const {
    const FoldType local_fold = fold;
    const auto add_to = [&](int lane, const auto& elements) {
      if constexpr (!Carries) {
        local_fold.add(*states[lane], elements);
      } else if (states[lane] != spare + lane) {
        add_carrying(local_fold, *states[lane], carries[states[lane] - partial], elements);
      }
    };
    for (int lane = 0; exceeds_cache && lane < count; ++lane) prefetch_line(i64(states[lane]));
    const bool has_runs = is_run(states) | is_run(states + width / 2);
    const TileType along = tile.along_lanes();
    int lane = 0;
    for (; lane + run_length <= count; lane += run_length) {
      if (has_runs && is_run(states + lane)) {
        using Run = typename TileType::template Elements<run_length, true>;
        add_to(lane, Run(along, first + lane));
      } else {
#pragma GCC unroll 8
        for (int i = 0; i < run_length; ++i) add_to(lane + i, One(tile, first + lane + i));
      }
    }
    for (; lane < count; ++lane) add_to(lane, One(tile, first + lane));
  }

  // Whether all lanes share one state. They are then ways of one column, so indices rise evenly.
  static MG_INLINE bool is_run(State* const* states) {
    u64 differences = 0;
#pragma unroll
    for (int i = 1; i < run_length; ++i) differences |= u64(states[i]) ^ u64(states[0]);
    return !differences;
  }
};

}  // namespace mgreduce
