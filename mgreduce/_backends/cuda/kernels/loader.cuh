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
  vector,    // side by side, and aligned as a whole
  run,       // side by side
  strided,   // a stride apart
  repeated,  // one element, broadcast
};

template <class StoredType, class ValueType, Access How, int Alignment, bool Swapped>
struct Operand {
  // NumPy counts any non-zero byte as true, which a C++ bool may not hold.
  using Stored = Either<same<StoredType, bool>, u8, StoredType>;
  using Value = ValueType;

  template <int Width>
  static constexpr bool packed = How == Access::vector && Width > 1;

  // A vector stays in whole words until it is used, so narrow values share registers.
  template <int Width>
  using Tile = Either<packed<Width>, Word<sizeof(Stored) * Width>, Array<Stored, Width>>;

  template <int Width>
  static MG_INLINE Tile<Width> load(i64 address, i64 stride) {
    if constexpr (packed<Width>) {
      return read<Tile<Width>, sizeof(Stored) * Width, true>(address);
    } else {
      const i64 step = How == Access::strided ? stride : sizeof(Stored);
      Tile<Width> tile;
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        const bool again = How == Access::repeated && i > 0;
        tile[i] = again ? tile[0] : read<Stored, Alignment>(address + i * step);
      }
      return tile;
    }
  }

  template <int Width>
  static MG_INLINE Value decode(const Tile<Width>& tile, int i) {
    Stored stored = bit_cast<Array<Stored, Width>>(tile)[i];
    if constexpr (Swapped) stored = swap_bytes(stored);
    return convert<Value>(convert<StoredType>(stored));
  }
};

// What a thread holds at once: `Outs` by `Depth` tiles of `Width` elements. `Outs` runs along
// the innermost kept axis and `Depth` along a reduced one. A tile lies along the innermost axis
// of all, so its elements go to neighbouring outputs (`Across`) or to the same one.
template <int Width, int Outs, int Depth, bool Across>
struct PatchShape {
  static constexpr int width = Width, outs = Outs, depth = Depth;
  static constexpr bool across = Across;
  static constexpr int kept_width = Across ? Width : 1, reduced_width = Across ? 1 : Width;
  static constexpr int states = Outs * kept_width, values_per_state = Depth * reduced_width;
};

template <class... Operands>
struct Loader {
  static constexpr int streams = sizeof...(Operands) + 2;
  using Position = Cursor<streams>;
  using Leader = Nth<0, Operands...>;

  template <class Shape, bool Whole>
  struct Patch {
    static constexpr int states = Shape::states;

    Tuple<typename Operands::template Tile<Shape::width>...> tiles[Shape::outs][Shape::depth];
    int depth;
    i64 index, index_per_depth, index_per_element;

    MG_INLINE Patch(const Position& start, const Position& per_element, const Position& per_out,
                    const Position& per_depth, int valid_outs, int valid_depth)
        : tiles{},
          depth(valid_depth),
          index(start.at[Position::index]),
          index_per_depth(per_depth.at[Position::index]),
          index_per_element(per_element.at[Position::index]) {
#pragma unroll
      for (int o = 0; o < Shape::outs; ++o) {
        // Reading the first output's tiles again takes fewer registers than skipping a missing one.
        Position tile = start.moved(per_out, o < valid_outs ? o : 0);
#pragma unroll
        for (int d = 0; d < Shape::depth; ++d, tile = tile.moved(per_depth, 1)) {
          if (Whole || d < valid_depth) {
            static_for<sizeof...(Operands)>([&](auto operand) {
              constexpr int k = decltype(operand)::value;
              get<k>(tiles[o][d]) =
                  Nth<k, Operands...>::template load<Shape::width>(tile.at[k], per_element.at[k]);
            });
          }
        }
      }
    }

    // The elements of the patch that belong to one of its states. In a `Full` patch no tile is
    // missing, and the check compiles away.
    template <bool Full>
    struct Elements {
      static constexpr int size = Shape::values_per_state;

      const Patch& patch;
      int state;

      template <int K>
      using Value = typename Nth<K, Operands...>::Value;

      template <int K>
      MG_INLINE Value<K> operand(int i) const {
        const auto& tile = get<K>(patch.tiles[state / Shape::kept_width][i / Shape::reduced_width]);
        const int element = (Shape::across ? state : i) % Shape::width;
        return Nth<K, Operands...>::template decode<Shape::width>(tile, element);
      }

      MG_INLINE bool present(int i) const {
        return Full || i / Shape::reduced_width < patch.depth;
      }

      MG_INLINE i64 index(int i) const {
        return patch.index + i / Shape::reduced_width * patch.index_per_depth +
               i % Shape::reduced_width * patch.index_per_element;
      }

      // Whether index(i) rises with i.
      MG_INLINE bool ascending() const {
        const i64 span = (Shape::reduced_width - 1) * patch.index_per_element;
        return span >= 0 && patch.index_per_depth >= span;
      }
    };
  };
};

}  // namespace mgreduce
