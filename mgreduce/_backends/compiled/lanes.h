// Walks an array in rows of lanes, and shows each operand's lanes side by side in memory.
// plan.py writes these structs, and explains the walk.
#pragma once

#include "intrinsics.cuh"  // first, since the other headers take CUDA's keywords for granted
#include "loader.cuh"

// Promises that no turn of the loop reads what another writes.
#ifdef __clang__
#define MG_EACH_LANE _Pragma("clang loop vectorize(assume_safety)")
#else
#define MG_EACH_LANE _Pragma("GCC ivdep")
#endif

namespace mgreduce {

// As in plan.py.
constexpr int vector_bytes = 64, most_axes = 64;
// Lanes are read this many at a time, so that copies of them stay in the L1 cache.
constexpr int segment = 256;

MG_INLINE i64 round_up(i64 count, i64 step) { return (count + step - 1) & -step; }

template <class T>
MG_INLINE T load(i64 address) {
  typedef T Unaligned __attribute__((aligned(1)));
  return *reinterpret_cast<const Unaligned*>(address);
}

template <int Streams>
struct Loop {
  i64 extent;
  Cursor<Streams> stride;
};

// Counts through nested loops, the first fastest.
template <int Streams>
struct Odometer {
  const Loop<Streams>* loops;
  i64 count;
  Cursor<Streams> position;
  i64 digits[most_axes];

  MG_INLINE Odometer(const Loop<Streams>* own, i64 own_count, const Cursor<Streams>& start)
      : loops(own), count(own_count), position(start) {
    for (int i = 0; i < count; ++i) digits[i] = 0;
  }

  // Gives false when it is back at the start.
  MG_INLINE bool advance() {
    for (int i = 0; i < count; ++i) {
      position = position.moved(loops[i].stride, 1);
      if (++digits[i] < loops[i].extent) return true;
      position = position.moved(loops[i].stride, -digits[i]);
      digits[i] = 0;
    }
    return false;
  }
};

enum class Spacing : i64 { adjacent, repeated, scattered };

// Where one stream's lanes lie.
struct LaneTable {
  const i64* offsets;
  Spacing spacing;
  i64 swapped;
  i64 end;  // of the array's bytes, from the walk's start
};

template <int Streams>
struct Plan {
  i64 columns, last_columns, ways;
  Loop<Streams> depth;
  LaneTable lanes[Streams];
  i64 kept_count, reduced_count;
  Loop<Streams> loops[2 * most_axes];  // the kept ones, then the reduced

  MG_INLINE i64 columns_at(const Odometer<Streams>& unit) const {
    return unit.digits[0] + 1 < loops[0].extent ? columns : last_columns;
  }
};

// Rows of one operand, whose lanes are adjacent.
struct Rows {
  i64 start, stride;
};

// Which rows and lanes to read. Row r has an element in lane l if r * pitch + l < limit.
struct Window {
  int rows, first, lanes, pitch, limit;

  MG_INLINE int lanes_in(int row) const { return greater(lesser(lanes, limit - row * pitch), 0); }
};

template <class ValueType>
struct Input {
  // NumPy counts any non-zero byte as true, which a C++ bool may not hold.
  using Stored = Either<same<ValueType, bool>, u8, ValueType>;
  using Value = ValueType;
  static constexpr int size = sizeof(Stored), part = is_complex<Stored> ? size / 2 : size;
  using Part = Word<part>;
  using Bits = Either<is_complex<Stored>, Array<Part, 2>, Part>;

  template <int Depth>
  struct alignas(vector_bytes) Copies {
    Bits items[Depth][segment];
  };

  static MG_INLINE Value read(const Rows& rows, int row, i64 lane) {
    const i64 address = rows.start + row * rows.stride + lane * size;
    if constexpr (is_complex<Stored>) {
      using Real = decltype(Stored::real);
      return {load<Real>(address), load<Real>(address + part)};
    } else if constexpr (same<Stored, Half>) {
      return {load<u16>(address)};
    } else {
      return convert<Value>(load<Stored>(address));
    }
  }

  // `Depth` rows of `padded` lanes may be read from the result, whatever the window holds.
  template <int Depth>
  static MG_INLINE Rows show(Rows rows, const Window& window, const LaneTable& table, i64 end,
                             int depth, int padded, Copies<Depth>& copies) {
    const i64 start = rows.start + window.first * size, reach = (depth - 1) * rows.stride;
    const bool is_inside = start + greater(reach, i64(0)) + padded * size <= end &&
                           (reach >= 0 || depth == window.rows);
    if (table.spacing == Spacing::adjacent && !table.swapped && is_inside) {
      return {start, rows.stride};
    }
    copy(rows, window, table, copies.items);
    return {i64(copies.items), sizeof(copies.items[0])};
  }

  static __noinline__ void copy(Rows rows, Window window, LaneTable table,
                                Bits (*__restrict copies)[segment]) {
    const i64* offsets = table.offsets + window.first;
    for (int row = 0; row < window.rows; ++row, rows.start += rows.stride) {
      const int lanes = window.lanes_in(row);
      Bits* own = copies[row];
      if (table.spacing == Spacing::adjacent) {
        memcpy(own, reinterpret_cast<const void*>(rows.start + offsets[0]), lanes * size);
      } else if (table.spacing == Spacing::repeated) {
        const Bits bits = load<Bits>(rows.start);
        for (int lane = 0; lane < lanes; ++lane) own[lane] = bits;
      } else {
#pragma GCC unroll 8
        for (int lane = 0; lane < lanes; ++lane) own[lane] = load<Bits>(rows.start + offsets[lane]);
      }
      if (table.swapped) swap_parts(reinterpret_cast<Part*>(own), lanes * (size / part));
    }
  }

  static MG_INLINE void swap_parts(Part* parts, int count) {
    for (int i = 0; i < count; ++i) {
      if constexpr (part == 2) parts[i] = __builtin_bswap16(parts[i]);
      if constexpr (part == 4) parts[i] = __builtin_bswap32(parts[i]);
      if constexpr (part == 8) parts[i] = __builtin_bswap64(parts[i]);
    }
  }
};

template <class... Inputs>
struct Reader {
  static constexpr int operands = sizeof...(Inputs), streams = operands + 2;
  using Position = Cursor<streams>;

  // The narrowest operand fills a vector with this many lanes.
  static constexpr int width = [] {
    int most = 8;
    ((most = most * Inputs::size < vector_bytes ? vector_bytes / Inputs::size : most), ...);
    return most;
  }();

  template <int Depth>
  using Copies = Tuple<typename Inputs::template Copies<Depth>...>;

  // What a loop over lanes reads.
  struct Tile {
    Rows rows[operands];
    const i64* lane_indices;
    i64 index, index_per_row;
    int pitch, limit;
  };

  template <int Depth>
  static MG_INLINE Tile tile_at(const Plan<streams>& plan, const Position& origin,
                                const Position& at, const Window& window, int depth,
                                Copies<Depth>& copies) {
    const Position per_row = Position{}.moved(plan.depth.stride, plan.ways);
    Tile tile{{},
              plan.lanes[Position::index].offsets + window.first,
              at.at[Position::index],
              per_row.at[Position::index],
              window.pitch,
              window.limit};
    static_for<operands>([&](auto operand) {
      constexpr int k = decltype(operand)::value;
      tile.rows[k] = Nth<k, Inputs...>::show({at.at[k], per_row.at[k]}, window, plan.lanes[k],
                                             origin.at[k] + plan.lanes[k].end, depth,
                                             round_up(window.lanes, width), get<k>(copies));
    });
    return tile;
  }

  // One lane's elements. All are loaded at once, since a load under a condition may not vectorise.
  template <int Depth, bool Whole>
  struct Elements {
    static constexpr int size = Depth;

    Tuple<Array<typename Inputs::Value, Depth>...> values;
    i64 first_index, index_per_row;
    int pitch, left;

    MG_INLINE Elements(const Tile& tile, i64 lane)
        : first_index(tile.index + tile.lane_indices[lane]),
          index_per_row(tile.index_per_row),
          pitch(tile.pitch),
          left(tile.limit - int(lane)) {
      static_for<operands>([&](auto operand) {
        constexpr int k = decltype(operand)::value;
#pragma unroll
        for (int i = 0; i < Depth; ++i) {
          get<k>(values)[i] = Nth<k, Inputs...>::read(tile.rows[k], i, lane);
        }
      });
    }

    template <int K>
    MG_INLINE auto operand(int i) const {
      return get<K>(values)[i];
    }
    MG_INLINE bool present(int i) const { return Whole || i * pitch < left; }
    MG_INLINE i64 index(int i) const { return first_index + i * index_per_row; }
    MG_INLINE bool ascending() const { return true; }
  };
};

}  // namespace mgreduce
