// Moves square tiles of elements between an array and a buffer, for a scan. In the buffer a row
// holds one step of each of some lines, side by side, however those lie in the array.
#pragma once

#include "input.h"

namespace mgreduce {

constexpr int side = least_width;

// The steps that each lane's line has: from `low` up to `high`.
struct Bounds {
  i64 low[side], high[side];
  i64 common_low, common_high;

  MG_INLINE void find_common() {
    common_low = low[0], common_high = high[0];
    for (int lane = 1; lane < side; ++lane) {
      common_low = greater(common_low, low[lane]);
      common_high = lesser(common_high, high[lane]);
    }
  }
};

// Where the lanes' lines lie in one array.
struct LineStarts {
  i64 at[side];
  bool are_adjacent;  // in which case they also have the same bounds
};

template <class Value>
struct alignas(line_bytes) SquareTile {
  static constexpr int size = sizeof(Value);
  using Word = Either<size == 16, Array<Array<u8, 8>, 2>,
                      Either<size == 8, u64, Either<size == 4, u32, Either<size == 2, u16, u8>>>>;
  typedef Word Unaligned __attribute__((aligned(1)));

  Word items[side * side];

  MG_INLINE Value read(int row, i64 lane) const {
    return Input<Value>::read({i64(items), side * size}, row, lane);
  }

  MG_INLINE void write(int row, i64 lane, const Value& value) {
    reinterpret_cast<Value*>(items)[row * side + lane] = value;
  }

  MG_INLINE void swap_bytes() {
    using Copy = typename Input<Value>::template Copy<1>;
    using Part = typename Input<Value>::Part;
    Copy::swap(reinterpret_cast<Part*>(items), sizeof(items) / sizeof(Part));
  }

  // Copies `rows` steps from `first` on, as far as the lines have them. It may copy a whole tile.
  // `direction` says whether later steps come next, or earlier ones.
  template <bool Loads>
  __noinline__ void move(const LineStarts& starts, const i64 stride, const Bounds& bounds,
                         const i64 first, const int rows, const int direction) {
    const auto copy = [&](i64 row, i64 lane, i64 address, i64 index) {
      Unaligned* outside = reinterpret_cast<Unaligned*>(address);
      if constexpr (Loads) {
        items[row * side + lane] = outside[index];
      } else {
        outside[index] = items[row * side + lane];
      }
    };
    const auto row_of = [&](i64 step) { return greater(lesser(step - first, i64(rows)), i64(0)); };
    const auto prefetch = [](i64 address) {
      for (int at = 0; at < side * size; at += line_bytes) prefetch_line(address + at);
    };
    if (starts.are_adjacent) {
      for (i64 row = row_of(bounds.common_low), to = row_of(bounds.common_high); row < to; ++row) {
        const i64 address = starts.at[0] + (first + row) * stride;
        prefetch(address + direction * side * stride);
        side_by_side<side>(0, [&](i64 lane) { copy(row, lane, address, lane); });
      }
    } else if (stride == size && bounds.common_low <= first && first + side <= bounds.common_high) {
      i64 addresses[side];
      for (int lane = 0; lane < side; ++lane) {
        addresses[lane] = starts.at[lane] + first * size;
        prefetch(addresses[lane] + direction * 4 * side * size);
      }
      // The compiler turns this into a transposition in registers.
      side_by_side<side>(0, [&](i64 row) {
#pragma unroll
        for (int lane = 0; lane < side; ++lane) copy(row, lane, addresses[lane], row);
      });
    } else {
      for (int lane = 0; lane < side; ++lane) {
        const i64 address = starts.at[lane] + first * stride;
        for (i64 row = row_of(bounds.low[lane]), to = row_of(bounds.high[lane]); row < to; ++row) {
          copy(row, lane, address + row * stride, 0);
        }
      }
    }
  }
};

}  // namespace mgreduce
