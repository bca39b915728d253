// The sums of each of many rows times each of a few factors, in float64. See matrix_product.py.
#pragma once

#include "lanes.h"
#include "compensated.cuh"

// Products may join their sums unrounded here, as they do in BLAS.
#ifdef __clang__
#pragma clang fp contract(fast)
#define MG_FUSED
#else
#define MG_FUSED __attribute__((optimize("fp-contract=fast")))
#endif

// Left to itself, GCC loads a vector again for each product, and loads then set the pace.
#ifdef __x86_64__
#define MG_KEEP_IN_REGISTER(vector) asm("" : "+v"(vector))
#else
#define MG_KEEP_IN_REGISTER(vector)
#endif

namespace mgreduce {

#ifdef __AVX512F__
constexpr int product_lanes = 8;
#elif defined(__AVX__)
constexpr int product_lanes = 4;
#else
constexpr int product_lanes = 2;
#endif

// Each lane adds up at most `LongestRun` products plainly, and those sums are compensated.
template <class Value, class Factor, int Factors, int LongestRun>
struct MatrixProduct {
  // Twelve sums, three values and a factor fill AVX2's sixteen registers.
  static constexpr int tile_rows = 3, tile_factors = Factors == 3 ? 3 : 4, lanes = product_lanes;
  static constexpr int tiles = (Factors + tile_factors - 1) / tile_factors;
  // So many values of each line, once widened, leave a tile's seven lines in the first cache.
  static constexpr int block = LongestRun * lanes < 512 ? LongestRun * lanes : 512;
  static constexpr int fetches = (tile_rows + tiles) / tiles;  // for each tile

  using Vector = double __attribute__((vector_size(8 * product_lanes)));
  using Line = Vector[block / lanes + 64 / sizeof(Vector)];  // staggered across the cache's sets
  using Sums = Vector[tile_rows][tile_factors];

  const Value* values;
  i64 rows, length;
  RunningSum<true>* totals;  // for each row and factor
  const Factor* factors[Factors];

  void run() const {
    Line wide_factors[tiles * tile_factors] = {}, wide_rows[tile_rows];
    for (i64 start = 0; start < length; start += block) {
      const int count = lesser(length - start, i64(block));
      const auto row_at = [&](i64 row) { return values + lesser(row, rows - 1) * length + start; };
      for (int f = 0; f < Factors; ++f) widen_line(factors[f] + start, count, wide_factors[f]);
      for (i64 row = 0; row < rows; row += tile_rows) {
        for (int r = 0; r < tile_rows; ++r) widen_line(row_at(row + r), count, wide_rows[r]);
        // The next rows lie too far apart for the hardware to fetch them. So does a factor.
        const void* next[tiles * fetches];
        for (auto& line : next) line = factors[row / tile_rows % Factors] + start + count;
        for (int r = 0; r < tile_rows; ++r) next[r] = row_at(row + tile_rows + r);
        for (int tile = 0; tile < tiles; ++tile) {
          Sums sums;
          multiply(wide_rows, wide_factors + tile * tile_factors, (count + lanes - 1) / lanes,
                   next + tile * fetches, sums);
          add(sums, row, tile * tile_factors);
        }
      }
    }
  }

  // Zeros fill the last vector.
  template <class T>
  static MG_INLINE void widen_line(const T* __restrict line, int count, Vector* __restrict wide) {
    wide[(count - 1) / lanes] = Vector{};
    for (int i = 0; i < count; ++i) {
      // NumPy counts any byte but zero as true, which a C++ bool may not hold.
      const auto value = reinterpret_cast<const Either<same<T, bool>, u8, T>*>(line)[i];
      reinterpret_cast<double*>(wide)[i] = same<T, bool> ? value != 0 : value;
    }
  }

  // Multiplies a tile of rows by a tile of factors, and meanwhile prefetches the lines in `next`.
  MG_FUSED static void multiply(const Line* wide_rows, const Line* wide_factors, int steps,
                                const void* const* next, Sums& out) {
    Sums sums = {};
    for (i64 step = 0; step < steps; ++step) {
#pragma unroll
      for (int i = 0; i < fetches; ++i) {
        __builtin_prefetch(static_cast<const Value*>(next[i]) + step * lanes, 0, 2);
      }
      Vector row[tile_rows];
#pragma unroll
      for (int r = 0; r < tile_rows; ++r) {
        row[r] = wide_rows[r][step];
        MG_KEEP_IN_REGISTER(row[r]);
      }
#pragma unroll
      for (int f = 0; f < tile_factors; ++f) {
        Vector factor = wide_factors[f][step];
        MG_KEEP_IN_REGISTER(factor);
#pragma unroll
        for (int r = 0; r < tile_rows; ++r) sums[r][f] += row[r] * factor;
      }
    }
#pragma unroll
    for (int i = 0; i < tile_rows * tile_factors; ++i) {
      out[i / tile_factors][i % tile_factors] = sums[i / tile_factors][i % tile_factors];
    }
  }

  MG_INLINE void add(const Sums& sums, i64 row, int factor) const {
    for (int r = 0; r < tile_rows && row + r < rows; ++r) {
      for (int f = 0; f < tile_factors && factor + f < Factors; ++f) {
        const double sum = pairwise_sum<lanes>([&](int lane) { return sums[r][f][lane]; });
        totals[(row + r) * Factors + factor + f].increase(sum);
      }
    }
  }
};

}  // namespace mgreduce
