// The step between two passes of digit counts, so that the host needn't wait for either. A block
// takes a slice, and a warp a target. The twin is in narrowing.py.
#pragma once

#include "order.cuh"
#include "teams.cuh"

namespace mgreduce {

MG_INLINE u64 summed(const u64* table, int part, int length) {
  u64 sum = 0;
#pragma unroll 16
  for (int i = 0; i < length; ++i) sum += table[part * length + i];
  return sum;
}

struct WarpSums {
  u64 before, total;
};

MG_INLINE WarpSums scanned(u64 amount) {
  WarpSums sums{0, amount};
  for (int distance = 1; distance < 32; distance *= 2) {
    const u64 theirs = exchanged(sums.total, distance);
    sums = {sums.before + (thread_in_block() & distance ? theirs : 0), sums.total + theirs};
  }
  return sums;
}

// Returns the digit that holds `rank`, which becomes the rank among that digit's keys. Each round
// cuts the range into a part for each lane.
MG_INLINE int digit_at(const u64* table, int bins, u64& rank) {
  int digit = 0;
  while (bins > 1) {
    const int length = greater(bins / 32, 1), parts = bins / length, lane = thread_in_block() % 32;
    const u64 in_part = lane < parts ? summed(table + digit, lane, length) : 0;
    const bool is_passed = scanned(in_part).before + in_part <= rank && lane < parts - 1;
    digit += int(scanned(is_passed).total) * length;
    rank -= scanned(is_passed ? in_part : 0).total;
    bins = length;
  }
  return digit;
}

template <class QuantilesType>
struct Narrow {
  // For each slice and target: the prefixes in order, as the next pass reads them. Then two words
  // for each: its own prefix, and its rank among the keys that have it. Then two for each slice:
  // its number of values, and of NaN.
  u64* records;
  const u64* counts;
  QuantilesType quantiles;
  i64 width, is_first, is_last;

  static constexpr int warp = 32;

  MG_INLINE void run() const {
    const int targets = 2 * quantiles.count, lane = threadIdx.x % warp, bins = 1 << width;
    const i64 slice = blockIdx.x, all_targets = quantiles.slices * targets;
    u64* sorted = records + slice * targets;
    u64* pairs = records + all_targets + 2 * slice * targets;
    u64* totals = records + 3 * all_targets + 2 * slice;

    for (int target = threadIdx.x / warp; target < targets; target += blockDim.x / warp) {
      const u64* table = counts + slice * (is_first ? 1 : targets) * bins;
      u64 prefix = 0, rank;
      if (is_first) {
        const u64 nans = is_float<typename QuantilesType::Value> ? load_cached(table + bins - 1) : 0;
        const u64 values = scanned(summed(table, lane, bins / warp)).total - nans;
        const Rank wanted = quantiles.rank(target / 2, values);
        rank = wanted.rank + (target % 2 && wanted.share > 0);
        if (target == 0 && lane < 2) store_fresh<false>(totals + lane, lane ? nans : values);
      } else {
        prefix = load_fresh<false>(pairs + 2 * target);
        rank = load_fresh<false>(pairs + 2 * target + 1);
        for (u64* other = sorted; load_fresh<false>(other) < prefix; ++other) table += bins;
      }
      const int digit = digit_at(table, bins, rank);
      if (lane < 2)
        store_fresh<false>(pairs + 2 * target + lane, lane ? rank : prefix << width | digit);
    }
    __syncthreads();

    for (int target = threadIdx.x; target < targets; target += blockDim.x) {
      const u64 prefix = load_fresh<false>(pairs + 2 * target);
      if (!is_last) {
        int place = 0;
        for (int other = 0; other < targets; ++other) {
          const u64 theirs = load_fresh<false>(pairs + 2 * other);
          place += theirs < prefix || (theirs == prefix && other < target);
        }
        store_fresh<false>(sorted + place, prefix);
      } else if (target % 2 == 0) {
        const u64 values = load_fresh<false>(totals);
        const u64 next = load_fresh<false>(pairs + 2 * target + 2);
        quantiles.deliver(target / 2, slice, prefix, next, quantiles.rank(target / 2, values).share,
                          values, load_fresh<false>(totals + 1));
      }
    }
  }
};

}  // namespace mgreduce
