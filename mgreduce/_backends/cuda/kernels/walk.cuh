// One thread's walk through memory: which patches are its own, and where they lie.
#pragma once

#include "loader.cuh"

namespace mgreduce {

// How a line of the innermost reduced axis is cut into tiles.
enum class Edges {
  none,  // into whole tiles
  tail,  // from its start, so that the last tile may overhang
  both,  // at aligned addresses, so that the first may too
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
  using Strides = typename LoaderType::template Strides<Shape::outs>;
  using Held = typename LoaderType::template Held<Shape>;
  template <bool Whole>
  using Patch = typename LoaderType::template Patch<Shape, Whole, Loose != Edges::none>;

  static_assert(Loose == Edges::none || (DepthAxis == 0 && !Shape::across && Shape::outs == 1));

  // If full and short patches shared their loads, values narrower than a register would be
  // unpacked all at once. On an H100 that slows uint8 rows from 98% of memory speed to 74%. And at
  // edges, members and further operands would check each of their loads.
  static constexpr bool loads_apart =
      (LoaderType::Leader::size < 4 && Shape::width * Shape::members > 1) ||
      (Loose != Edges::none && Shape::members + LoaderType::loaded_operands > 2);

  static constexpr int depth_width = DepthAxis == 0 ? Shape::reduced_width : 1;

  // A thread's tiles along the innermost kept axis lie `patches` tiles apart, so that
  // neighbouring threads read neighbouring tiles. One that would overhang steps back, and repeats
  // its neighbour's work instead: that takes fewer registers than skipping what is missing.
  struct Outputs {
    Position start;
    Array<Position, Shape::outs> offsets;
    Array<int, Shape::outs> repeated;  // leading steps of each tile that another one delivers
  };

  static MG_INLINE Outputs locate_outputs(const ChunkType& chunk, i64 patch) {
    const auto& inner = chunk.kept[0];
    const i64 first = (KeptRank > 1 ? inner.take_digit(patch) : patch) * Shape::kept_width;
    const i64 last = inner.extent - Shape::kept_width, start = lesser(first, last);
    Outputs outputs{chunk.origin.moved(inner.stride, start)};
#pragma unroll
    for (int o = 0; o < Shape::outs; ++o) {
      const i64 wanted = first + o * inner.patches * Shape::kept_width, at = lesser(wanted, last);
      outputs.offsets[o] = Position{}.moved(inner.stride, at - start);
      outputs.repeated[o] = int(wanted - at);
    }
#pragma unroll
    for (int a = 1; a < KeptRank; ++a) {
      const i64 digit = a + 1 < KeptRank ? chunk.kept[a].take_digit(patch) : patch;
      outputs.start = outputs.start.moved(chunk.kept[a].stride, digit);
    }
    return outputs;
  }

  // How far apart in the output a tile's states lie.
  static MG_INLINE i64 output_stride(const ChunkType& chunk) {
    return (Shape::across ? chunk.kept[0].stride : chunk.per_member).at[Position::output];
  }

  static MG_INLINE Strides strides_of(const ChunkType& chunk, const Outputs& outputs, int pitch) {
    return {chunk.per_member, (Shape::across ? chunk.kept[0] : chunk.reduced[0]).stride,
            Position{}.moved(chunk.reduced[DepthAxis].stride, pitch * depth_width),
            outputs.offsets};
  }

  // Adds a slice that is exactly one patch. Such tiles often share sectors, and on an H100 run up
  // to 20% faster if those stay cached.
  static MG_INLINE void add_only_patch(const FoldType& fold, StateType* states,
                                       const ChunkType& chunk, const Outputs& outputs) {
    const Strides strides = strides_of(chunk, outputs, 1);
    const Held held(outputs.start, strides);
    add<true>(fold, states, Patch<true>(outputs.start, strides, held, {Shape::depth}, false));
  }

  // Adds the patches at positions begin, begin + step, ... of the reduced axes. A patch's tiles
  // lie 2^pitch_bits tiles apart on the depth axis, and the next patches fill the gaps.
  static MG_INLINE void add_chunk(const FoldType& fold, StateType* states, const ChunkType& chunk,
                                  i64 kept_patch, i64 begin, i64 end, int step, int pitch_bits) {
    const Outputs outputs = locate_outputs(chunk, kept_patch);
    const auto& deep = chunk.reduced[DepthAxis];
    const int pitch = 1 << pitch_bits;
    const auto strides = strides_of(chunk, outputs, pitch);
    if constexpr (LoaderType::loaded_operands + 2 < LoaderType::streams) {
      if (begin >= end) return;  // an empty chunk has no elements to hold
    }
    const Held held(outputs.start, strides);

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

      const int head = overhang(line);
      const i64 first_step = first_tile * depth_width - head;
      const Position start = line.moved(deep.stride, first_step);
      const Presence present = presence(first_tile ? 0 : head, deep.extent - first_step, pitch_bits);
      const bool is_full =
          present.steps.begin == 0 && present.steps.end == Shape::depth * depth_width;
      if constexpr (is_bulky<FoldType>) {
        add<false>(fold, states, Patch<false>(start, strides, held, present));
      } else if constexpr (loads_apart) {
        if (true_across_warp(is_full)) {
          add<true>(fold, states, Patch<true>(start, strides, held, present));
        } else {
          add<false>(fold, states, Patch<false>(start, strides, held, present));
        }
      } else {
        const Patch<false> patch(start, strides, held, present);
        if (true_across_warp(is_full)) {
          add<true>(fold, states, patch);
        } else {
          add<false>(fold, states, patch);
        }
      }
    }
  }

  // How many steps before its line the first tile starts.
  static MG_INLINE int overhang(const Position& line) {
    constexpr int size = LoaderType::Leader::size;
    return Loose == Edges::both ? u32(line.at[0]) % (size * Shape::width) / size : 0;
  }

  // `left` steps lie between the patch's start and the end of its line.
  static MG_INLINE Presence presence(int head, i64 left, int pitch_bits) {
    const int apart = depth_width << pitch_bits;
    const u32 near = u32(greater(lesser(left, i64(Shape::depth) * apart), i64(0)));
    const int depth = (near + apart - 1) / depth_width >> pitch_bits;
    if constexpr (Loose == Edges::none) return {depth, {0, depth * depth_width}};
    const int last = lesser(int(near) - (depth - 1) * apart, int(depth_width));
    return {depth, {head, (depth - 1) * depth_width + last}};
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
