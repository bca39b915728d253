// Reads one operand: where it lies if its lanes are side by side, and otherwise from a copy.
#pragma once

#include "lanes.h"

namespace mgreduce {

// Lanes are copied this many at a time, so that the copies stay in the L1 cache.
constexpr int segment = 256;

enum class LaneSpacing : i64 { adjacent, repeated, scattered };

// Where one stream's lanes lie. loops.py writes it.
struct LaneTable {
  const i64* offsets;
  LaneSpacing spacing;
  i64 swapped;
  i64 ahead;       // how far to prefetch
  i64 begin, end;  // of the array's bytes, from the walk's start
};

struct Rows {
  i64 start, stride, ahead = 0, per_unit = 0;
};

// Some rows of `lanes` lanes, from lane `first` of `pitch`. The last row may end early.
// It lies alike in `units` neighbouring units, from `unit` on.
struct Frame {
  int rows, first, lanes, pitch;
  int limit;  // row r has an element in lane `first` + l if r * pitch + l < limit
  int unit, units;

  MG_INLINE int lanes_in(int row) const { return lesser(lanes, limit - row * pitch); }
};

// Clang sees that lanes are adjacent only if they are added to a pointer.
template <class T>
MG_INLINE T load(i64 address, i64 index = 0) {
  typedef T Unaligned __attribute__((aligned(1)));
  return reinterpret_cast<const Unaligned*>(address)[index];
}

// Prefetches into L2, which tracks more misses at once. With L1, rows take twice as long on Zen 4.
MG_INLINE void prefetch_line(i64 address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  asm volatile("");  // or GCC drops a function that only prefetches
}

template <class ValueType>
struct Input {
  using Value = ValueType;
  static constexpr int size = sizeof(Value), part = is_complex<Value> ? size / 2 : size;
  using Part = Either<part == 8, u64, Either<part == 4, u32, Either<part == 2, u16, u8>>>;

  static MG_INLINE Value read(const Rows& rows, int row, i64 lane) {
    const i64 address = rows.start + row * rows.stride;
    if constexpr (is_complex<Value>) {
      using Real = decltype(Value::real);
      return {load<Real>(address, 2 * lane), load<Real>(address, 2 * lane + 1)};
    } else if constexpr (same<Value, Half>) {
      return {load<u16>(address, lane)};
    } else if constexpr (same<Value, bool>) {
      return load<u8>(address, lane) != 0;  // NumPy counts any such byte as true
    } else {
      return load<Value>(address, lane);
    }
  }

  // `rows` count from the walk's start. Padding may lie anywhere among the array's own bytes.
  static MG_INLINE bool lies_ready(Rows rows, const LaneTable& table, i64 count, int lanes) {
    const i64 last = rows.start + (count - 1) * rows.stride;
    return table.spacing == LaneSpacing::adjacent && !table.swapped && last >= table.begin &&
           greater(rows.start, last) + lanes * size <= table.end;
  }

  template <int Depth>
  struct alignas(line_bytes) Copy {
    Part items[Depth][segment][size / part];

    __noinline__ Rows of(Rows rows, Frame frame, LaneTable table) {
      const i64* offsets = table.offsets + frame.first;
      int gathered = 0;
      if (table.spacing == LaneSpacing::scattered && frame.lanes_in(frame.rows - 1) == frame.lanes) {
        static_for<Depth>([&](auto less) {
          constexpr int count = decltype(less)::value + 1;
          if (frame.rows == count) gather<count>(rows, offsets, frame.lanes);
        });
        gathered = frame.rows;
      }
      for (int row = gathered; row < frame.rows; ++row) {
        const i64 start = rows.start + row * rows.stride;
        const int lanes = greater(frame.lanes_in(row), 0);
        if (table.spacing == LaneSpacing::adjacent) {
          const i64 from = start + offsets[0];
          for (int i = 0; i < lanes * size; i += line_bytes) prefetch_line(from + rows.ahead + i);
          memcpy(items[row], reinterpret_cast<const void*>(from), lanes * size);
        } else if (table.spacing == LaneSpacing::repeated) {
          MG_INDEPENDENT
          for (int lane = 0; lane < lanes; ++lane) take(row, lane, start);
        } else {
          for (int lane = 0; lane < lanes; ++lane) take(row, lane, start + offsets[lane]);
        }
      }
      for (int row = 0; table.swapped && row < frame.rows; ++row) {
        swap(items[row][0], frame.lanes * (size / part));
      }
      return {i64(items), sizeof(items[0])};
    }

    template <int Count>
    MG_INLINE void gather(const Rows rows, const i64* offsets, int lanes) {
      for (int lane = 0; lane < lanes; ++lane) {
        const i64 start = rows.start + offsets[lane];
        prefetch_line(start + rows.ahead + lane % Count * rows.stride);  // the rows take turns
#pragma unroll
        for (int row = 0; row < Count; ++row) take(row, lane, start + row * rows.stride);
      }
    }

    MG_INLINE void take(int row, int lane, i64 address) {
      for (int i = 0; i < size / part; ++i) items[row][lane][i] = load<Part>(address + i * part);
    }

    static MG_INLINE void swap(Part* parts, int count) {
      for (int i = 0; i < count; ++i) {
        if constexpr (part == 2) parts[i] = __builtin_bswap16(parts[i]);
        if constexpr (part == 4) parts[i] = __builtin_bswap32(parts[i]);
        if constexpr (part == 8) parts[i] = __builtin_bswap64(parts[i]);
      }
    }
  };
};

}  // namespace mgreduce
