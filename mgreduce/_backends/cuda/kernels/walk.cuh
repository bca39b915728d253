// One thread's walk through memory: which patches are its own, and where they lie.
#pragma once

#include "loader.cuh"

namespace mgreduce {

// How a line of the innermost reduced axis is cut into tiles.
enum class Edges {
  none,  // into whole tiles
  tail,  // from its start, with loose elements at its end
  both,  // at aligned addresses, with loose elements at both ends
};

// Whether a fold has too much code for a second copy that serves full patches.
template <class FoldType>
constexpr bool is_bulky = false;

template <class LoaderType, class FoldType, class Shape, int KeptRank, int ReducedRank,
          int DepthAxis, Edges Loose>
struct Walk {
  using PatchType = Shape;
  using Folding = FoldType;
  using StateType = typename FoldType::StateType;
  using Position = typename LoaderType::Position;
  using ChunkType = Chunk<LoaderType::streams, KeptRank, ReducedRank>;
  template <class Form, bool Whole>
  using Patch = typename LoaderType::template Patch<Form, Whole>;

  // If full and short patches shared their loads, values narrower than a register would be
  // unpacked all at once. On an H100 that slows uint8 rows from 98% of memory speed to 74%.
  static constexpr bool unpacks =
      sizeof(typename LoaderType::Leader::Stored) < 4 && Shape::width > 1;

  // A thread's tiles along the innermost kept axis lie `patches` tiles apart, so that
  // neighbouring threads read neighbouring tiles.
  struct Outputs {
    Position start;
    Position per_out;
    int count;
    int repeated;  // leading outputs of the tile that its neighbour delivers
  };

  static MG_INLINE Outputs locate_outputs(const ChunkType& chunk, i64 patch) {
    const auto& inner = chunk.kept[0];
    const i64 first = (KeptRank > 1 ? inner.take_digit(patch) : patch) * Shape::kept_width;
    const i64 pitch = inner.patches * Shape::kept_width;
    // A last tile that would overhang steps back, and repeats its neighbour's work instead.
    const i64 last = inner.extent - Shape::kept_width;
    Outputs outputs{chunk.origin.moved(inner.stride, lesser(first, last)),
                    Position{}.moved(inner.stride, pitch), 1, int(greater(first - last, i64(0)))};
#pragma unroll
    for (int o = 1; o < Shape::outs; ++o) outputs.count += first + o * pitch <= last;
#pragma unroll
    for (int a = 1; a < KeptRank; ++a) {
      const i64 digit = a + 1 < KeptRank ? chunk.kept[a].take_digit(patch) : patch;
      outputs.start = outputs.start.moved(chunk.kept[a].stride, digit);
    }
    return outputs;
  }

  // Adds the patches at positions begin, begin + step, ... of the reduced axes. A patch's tiles
  // lie 2^pitch_bits tiles apart on the depth axis, and the next patches fill the gaps.
  static MG_INLINE void add_chunk(const FoldType& fold, StateType* states, const ChunkType& chunk,
                                  i64 kept_patch, i64 begin, i64 end, int step, int pitch_bits) {
    constexpr int depth_width = DepthAxis == 0 ? Shape::reduced_width : 1;
    const Outputs outputs = locate_outputs(chunk, kept_patch);
    const auto& deep = chunk.reduced[DepthAxis];
    const int pitch = 1 << pitch_bits;
    const Position per_depth = Position{}.moved(deep.stride, pitch * depth_width);
    const Position& per_element = (Shape::across ? chunk.kept[0] : chunk.reduced[0]).stride;

#pragma unroll 1
    for (i64 position = begin; position < end; position += step) {
      Position line = outputs.start;
      i64 rest = position, first_tile = 0;
#pragma unroll
      for (int a = 0; a < ReducedRank; ++a) {
        const i64 digit = a + 1 < ReducedRank ? chunk.reduced[a].take_digit(rest) : rest;
        if (a == DepthAxis) {
          first_tile = (digit & -i64(pitch)) * Shape::depth + (digit & (pitch - 1));
        } else {
          line = line.moved(chunk.reduced[a].stride, digit * (a == 0 ? Shape::reduced_width : 1));
        }
      }

      const int head = loose_head(line, deep.extent);
      const i64 tiles = u64(deep.extent - head) / depth_width;
      const i64 depth = (tiles - first_tile + pitch - 1) >> pitch_bits;
      const Position start = line.moved(deep.stride, head + first_tile * depth_width);
      const int present = int(lesser(depth, i64(Shape::depth)));
      if constexpr (is_bulky<FoldType>) {
        add<false>(fold, states,
                   Patch<Shape, false>(start, per_element, outputs.per_out, per_depth,
                                       outputs.count, present));
      } else if constexpr (unpacks) {
        if (true_across_warp(depth >= Shape::depth)) {
          add<true>(fold, states,
                    Patch<Shape, true>(start, per_element, outputs.per_out, per_depth,
                                       outputs.count, Shape::depth));
        } else {
          add<false>(fold, states,
                     Patch<Shape, false>(start, per_element, outputs.per_out, per_depth,
                                         outputs.count, present));
        }
      } else {
        const Patch<Shape, false> patch(start, per_element, outputs.per_out, per_depth,
                                        outputs.count, present);
        if (true_across_warp(depth >= Shape::depth)) {
          add<true>(fold, states, patch);
        } else {
          add<false>(fold, states, patch);
        }
      }

      if constexpr (Loose != Edges::none) {
        static_assert(DepthAxis == 0 && !Shape::across && Shape::outs == 1);
        // The line's first `pitch` patches share out its loose elements.
        const i64 body = tiles * Shape::width;
        const int count = first_tile < pitch ? int(deep.extent - body) : 0;
#pragma unroll 1
        for (int loose = int(first_tile & (pitch - 1)); loose < count; loose += pitch) {
          const Position element = line.moved(deep.stride, loose < head ? loose : loose + body);
          add<true>(fold, states,
                    Patch<PatchShape<1, 1, 1, false>, true>(element, per_element, per_element,
                                                            per_depth, 1, 1));
        }
      }
    }
  }

  static MG_INLINE int loose_head(const Position& line, i64 extent) {
    if constexpr (Loose == Edges::both) {
      constexpr int size = sizeof(typename LoaderType::Leader::Stored);
      return int(lesser(i64(u32(-line.at[0]) % (size * Shape::width) / size), extent));
    } else {
      return 0;
    }
  }

  template <bool Full, class Loaded>
  static MG_INLINE void add(const FoldType& fold, StateType* states, const Loaded& patch) {
#pragma unroll
    for (int s = 0; s < Loaded::states; ++s) {
      fold.add(states[s], typename Loaded::template Elements<Full>{patch, s});
    }
  }
};

}  // namespace mgreduce
