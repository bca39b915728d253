// Turns bytes in memory into values: alignment, byte order, strides and further operands.
#pragma once

#include "numbers.cuh"
#include "table.cuh"

namespace mgreduce {

template <int Bytes>
using Word = Either<Bytes == 16, uint4,
                    Either<Bytes == 8, u64, Either<Bytes == 4, u32, Either<Bytes == 2, u16, u8>>>>;

// Reads a T in words of `Bytes`, which the address must be aligned to.
template <class T, int Bytes, bool Once = false>
MG_INLINE T read(i64 address) {
  const auto* source = reinterpret_cast<const Word<Bytes>*>(address);
  Array<Word<Bytes>, sizeof(T) / Bytes> words;
#pragma unroll
  for (int i = 0; i < int(sizeof(T) / Bytes); ++i) {
    words[i] = Once ? load_once(source + i) : load_cached(source + i);
  }
  return bit_cast<T>(words);
}

template <class T>
MG_INLINE T swap_bytes(T x) {
  if constexpr (is_complex<T>) {
    return {swap_bytes(x.real), swap_bytes(x.imag)};
  } else {
    const auto bytes = bit_cast<Array<u8, sizeof(T)>>(x);
    Array<u8, sizeof(T)> swapped;
#pragma unroll
    for (int i = 0; i < int(sizeof(T)); ++i) swapped[i] = bytes[sizeof(T) - 1 - i];
    return bit_cast<T>(swapped);
  }
}

// How the elements of a tile lie in memory.
enum class Access {
  run,       // side by side
  strided,   // strides apart
  repeated,  // one element, broadcast
};

// How often the walk comes back to an operand's elements.
enum class Reuse {
  streamed,   // never
  cached,     // it is broadcast along some axis, so it should stay in the caches
  shared,     // it is also the same for all of a thread's outputs, which load it once
  per_slice,  // it is the same along all reduced axes, so a thread holds it through a chunk
  constant,   // it is one number for a whole chunk
};

// A tile's steps, or part of a patch's elements, from `begin` up to `end`.
struct Span {
  int begin, end;
};

// The part of a patch in the array. Only at the edges of a line can part of a tile be missing.
struct Presence {
  int depth;
  Span steps;
};

// `Alignment` is that of a run's start, or else of each element.
template <class StoredType, class ValueType, Access How, int Alignment, bool Swapped,
          Reuse Again>
struct Operand {
  // NumPy counts any non-zero byte as true, which a C++ bool may not hold.
  using Stored = Either<same<StoredType, bool>, u8, StoredType>;
  using Value = ValueType;
  static constexpr int size = sizeof(Stored), alignment = Alignment;
  static constexpr Access access = How;
  static constexpr Reuse reuse = Again;
  static constexpr bool is_held = Again == Reuse::per_slice || Again == Reuse::constant;
  static constexpr bool blends =
      How == Access::run && size < 4 && same<StoredType, Value> && !Swapped;

  // A run stays in whole words until it is used, so narrow values share registers. The words are
  // aligned, so they may hold bytes from beyond the array, but none from another page.
  template <int Count>
  struct Words {
    static constexpr bool shifted = Alignment < 4 && Alignment < Count * size;
    static constexpr int word = shifted ? 4 : Alignment, used = (Count * size + word - 1) / word;
    static constexpr int loaded = shifted ? (Count * size + 7 - Alignment) / 4 : used;

    Array<Word<word>, loaded> words;
    u32 phase;

    template <int Members>
    MG_INLINE void load(i64 address, i64, i64, Span steps, bool is_streamed) {
      if constexpr (shifted) phase = u32(address) % 4;
      const int lead = shifted ? phase : 0;
      const auto* source = reinterpret_cast<const Word<word>*>(shifted ? address & -4 : address);
      const int begin = lead + steps.begin * Members * size, end = lead + steps.end * Members * size;
#pragma unroll
      for (int w = 0; w < loaded; ++w) {
        if (loaded == 1) {
          const bool is_last_use = is_streamed && Again == Reuse::streamed;
          words[w] = is_last_use ? load_once(source) : load_cached(source);
        } else if (w * word < end && begin < (w + 1) * word) {
          words[w] = load_cached(source + w);
        }
      }
    }

    // The run's bytes from 4 w on.
    MG_INLINE u32 word_at(int w) const {
      if constexpr (shifted) {
        return word_from(words[w], words[lesser(w + 1, loaded - 1)], phase);
      } else if constexpr (word < 4) {
        return words[0];
      } else {
        return bit_cast<Array<u32, used * word / 4>>(words)[w];
      }
    }

    MG_INLINE Stored at(int i) const {
      if constexpr (size < 4) {
        return part_of(word_at(i * size / 4), i);
      } else {
        Array<u32, size / 4> packed;
#pragma unroll
        for (int w = 0; w < size / 4; ++w) packed[w] = word_at(i * size / 4 + w);
        return bit_cast<Stored>(packed);
      }
    }

    // The word of element i, with all that lies outside `elements` replaced at once.
    MG_INLINE u32 blended(int i, Span elements, Stored fallback) const {
      const int w = i * size / 4;
      const u32 kept = lowest_bits(8 * (elements.end * size - 4 * w)) &
                       ~lowest_bits(8 * (elements.begin * size - 4 * w));
      const u32 filling = bit_cast<Word<size>>(fallback) * (size == 1 ? 0x01010101u : 0x10001u);
      return (word_at(w) & kept) | (filling & ~kept);
    }
  };

  static MG_INLINE Stored part_of(u32 word, int i) {
    return bit_cast<Stored>(Word<size>(word >> i * size % 4 * 8));
  }

  static MG_INLINE i32 integer_of(u32 word, int i) {
    if constexpr (same<StoredType, bool>) {
      word = (((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) >> 7 & 0x01010101;
    }
    return extended_part<size, is_signed<Stored>>(word, i % (4 / size));
  }

  template <int Count>
  struct Singles {
    Array<Stored, How == Access::repeated ? 1 : Count> items;

    template <int Members>
    MG_INLINE void load(i64 address, i64 per_step, i64 per_member, Span steps, bool) {
#pragma unroll
      for (int i = 0; i < int(sizeof(items) / size); ++i) {
        const int step = i / Members;
        if (How == Access::repeated || (steps.begin <= step && step < steps.end)) {
          items[i] = read<Stored, Alignment>(address + step * per_step + i % Members * per_member);
        }
      }
    }

    MG_INLINE Stored at(int i) const { return items[How == Access::repeated ? 0 : i]; }
  };

  template <int Count>
  using Tile = Either<How == Access::run, Words<Count>, Singles<Count>>;

  static MG_INLINE Value decode(Stored stored) {
    if constexpr (Swapped) stored = swap_bytes(stored);
    return convert<Value>(convert<StoredType>(stored));
  }
};

// How to go through a state's values so that their indices rise. Any of the last three combine.
enum Order { unknown_order = -1, tiles_backwards = 1, depth_backwards = 2, depth_first = 4 };

// What a thread holds at once: `Outs` by `Depth` tiles. `Outs` runs along the innermost kept axis
// and `Depth` along a reduced one. A tile is `Width` steps along the innermost axis of all, so they
// go to neighbouring outputs (`Across`) or to the same one. A step is one element, or else the
// `Members` of a short axis that lies further in, which is reduced if the tile's is kept. With a
// `Pitch`, the tiles of the depth lie so many apart on that innermost axis.
template <int Width, int Outs, int Depth, bool Across, int Members, int Rising, int Pitch>
struct PatchShape {
  static constexpr int width = Width, outs = Outs, depth = Depth, members = Members, pitch = Pitch;
  static constexpr bool across = Across, is_ordered = Rising != unknown_order;
  static constexpr int kept_width = Across ? Width : 1, reduced_width = Across ? 1 : Width;
  static constexpr int states_per_tile = Across ? Width : Members;
  static constexpr int values_per_tile = Across ? Members : Width;
  static constexpr int states = Outs * states_per_tile, values_per_state = Depth * values_per_tile;

  static constexpr bool has(int flag) { return is_ordered && Rising & flag; }

  static MG_INLINE int tile_of(int value) {
    const int tile = has(depth_first) ? value % Depth : value / values_per_tile;
    return has(depth_backwards) ? Depth - 1 - tile : tile;
  }

  static MG_INLINE int place_in_tile(int value) {
    const int place = has(depth_first) ? value / Depth : value % values_per_tile;
    return has(tiles_backwards) ? values_per_tile - 1 - place : place;
  }
};

template <class... Operands>
struct Loader {
  static constexpr int streams = sizeof...(Operands) + 2;
  static constexpr int loaded_operands = (int(!Operands::is_held) + ...);  // for every patch
  using Position = Cursor<streams>;
  using Leader = Nth<0, Operands...>;

  template <int Outs>
  struct Strides {
    Position per_member, per_step, per_depth;
    Array<Position, Outs> to_outs;
  };

  template <class Shape>
  using Tiles = Tuple<typename Operands::template Tile<Shape::width * Shape::members>...>;

  // The tiles that all of a thread's patches in a chunk have in common.
  template <class Shape>
  struct Held {
    Tiles<Shape> tiles[Shape::outs];

    MG_INLINE Held(const Position& start, const Strides<Shape::outs>& strides) : tiles{} {
      static_for<sizeof...(Operands)>([&](auto operand) {
        constexpr int k = decltype(operand)::value;
        constexpr Reuse reuse = Nth<k, Operands...>::reuse;
        if constexpr (Nth<k, Operands...>::is_held) {
#pragma unroll
          for (int o = 0; o < (reuse == Reuse::constant ? 1 : Shape::outs); ++o) {
            get<k>(tiles[o]).template load<Shape::members>(
                start.at[k] + strides.to_outs[o].at[k], Shape::across ? strides.per_step.at[k] : 0,
                strides.per_member.at[k], {0, Shape::width}, false);
          }
        }
      });
    }
  };

  template <class Shape, bool Whole, bool Ragged>
  struct Patch {
    static constexpr int states = Shape::states, width = Shape::width;

    Tiles<Shape> tiles[Shape::outs][Shape::depth];
    Held<Shape> held;  // a copy costs no registers, and a reference would keep it in local memory
    Presence presence;
    i64 index, index_per_depth, index_per_place;

    // Data that `is_streamed` is the first to be evicted from the caches.
    MG_INLINE Patch(const Position& start, const Strides<Shape::outs>& strides,
                    const Held<Shape>& common, Presence present, bool is_streamed = true)
        : tiles{},
          held(common),
          presence(present),
          index(start.at[Position::index]),
          index_per_depth(strides.per_depth.at[Position::index]),
          index_per_place(
              (Shape::across ? strides.per_member : strides.per_step).at[Position::index]) {
#pragma unroll
      for (int o = 0; o < Shape::outs; ++o) {
        Position tile = start.moved(strides.to_outs[o], 1);
#pragma unroll
        for (int d = 0; d < Shape::depth; ++d, tile = tile.moved(strides.per_depth, 1)) {
          if (!Whole && d >= present.depth) continue;
          const Span steps = Ragged && !Whole ? steps_of(d) : Span{0, width};
          static_for<sizeof...(Operands)>([&](auto operand) {
            constexpr int k = decltype(operand)::value;
            using Source = Nth<k, Operands...>;
            // A distance that the compiler knows is part of the load, and takes no instruction.
            const i64 address = Shape::pitch && Shape::outs == 1 && Source::access == Access::run
                                    ? start.at[k] + d * Shape::pitch * width * Source::size
                                    : tile.at[k];
            if constexpr (!Source::is_held) {
              if (Source::reuse == Reuse::shared && o > 0) return;
              get<k>(tiles[o][d])
                  .template load<Shape::members>(address, strides.per_step.at[k],
                                                 strides.per_member.at[k], steps, is_streamed);
            }
          });
        }
      }
    }

    MG_INLINE Span steps_of(int d) const {
      return {d == 0 ? presence.steps.begin : 0, presence.steps.end - d * width};
    }

    // The elements of the patch that belong to one of its states. In a `Full` patch none is
    // missing, and the check compiles away.
    template <bool Full>
    struct Elements {
      static constexpr int size = Shape::values_per_state;
      static constexpr bool has_whole_tiles = Full || !Ragged;

      const Patch& patch;
      int state;

      template <int K>
      using Value = typename Nth<K, Operands...>::Value;

      template <int K>
      MG_INLINE Value<K> operand(int i) const {
        return Nth<K, Operands...>::decode(tile<K>(i).at(element(i)));
      }

      // `As` is the operand's own type, or i32 for a short integer.
      template <int K, class As>
      MG_INLINE As operand_or(int i, Value<K> fallback) const {
        using Source = Nth<K, Operands...>;
        if constexpr (Source::blends) {
          const int d = Shape::tile_of(i), whole = d < patch.presence.depth ? width : 0;
          const Span steps = Ragged ? patch.steps_of(d) : Span{0, whole};
          const Span elements{steps.begin * Shape::members, steps.end * Shape::members};
          const u32 word = Full ? tile<K>(i).word_at(element(i) * Source::size / 4)
                                : tile<K>(i).blended(element(i), elements, fallback);
          if constexpr (same<As, i32>) {
            return Source::integer_of(word, element(i));
          } else {
            return Source::decode(Source::part_of(word, element(i)));
          }
        } else {
          return present(i) ? operand<K>(i) : fallback;
        }
      }

      template <int K>
      MG_INLINE const auto& tile(int i) const {
        using Source = Nth<K, Operands...>;
        constexpr bool is_one = Source::reuse == Reuse::constant || Source::reuse == Reuse::shared;
        const int out = is_one ? 0 : state / Shape::states_per_tile;
        return get<K>(Source::is_held ? patch.held.tiles[out] : patch.tiles[out][Shape::tile_of(i)]);
      }

      MG_INLINE int element(int i) const {
        const int kept = state % Shape::states_per_tile, reduced = Shape::place_in_tile(i);
        return Shape::across ? kept * Shape::members + reduced : reduced * Shape::members + kept;
      }

      MG_INLINE int count() const {
        const Presence& presence = patch.presence;
        return Full     ? size
               : Ragged ? presence.steps.end - presence.steps.begin
                        : presence.depth * Shape::values_per_tile;
      }

      MG_INLINE bool present(int i) const {
        const int d = Shape::tile_of(i), step = d * width + Shape::place_in_tile(i);
        if constexpr (has_whole_tiles) {
          return Full || d < patch.presence.depth;
        } else {
          return (d > 0 || patch.presence.steps.begin <= step) & (step < patch.presence.steps.end);
        }
      }

      MG_INLINE i64 index(int i) const {
        return patch.index + Shape::tile_of(i) * patch.index_per_depth +
               Shape::place_in_tile(i) * patch.index_per_place;
      }

      // Whether index(i) rises with i.
      MG_INLINE bool ascending() const {
        const i64 span = (Shape::values_per_tile - 1) * patch.index_per_place;
        return Shape::is_ordered || (span >= 0 && patch.index_per_depth >= span);
      }
    };
  };
};

}  // namespace mgreduce
