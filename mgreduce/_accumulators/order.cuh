// Quantiles: which order statistics each needs, and how it lies between them. The twin is in
// order.py, and cuda/selection.py writes these structs.
#pragma once

#include "keys.cuh"

namespace mgreduce {

enum class Rule : i64 { between, lower, higher, nearest, midpoint, averaged, closest };

struct Wanted {
  double q, offset, empty;
  i64 skips_nan;
};

struct Rank {
  i64 rank;
  double share;  // how far the quantile lies from this rank towards the next
};

MG_INLINE double floats_between(double a, double b, double share) {
  const double from_nearer = share < 0.5 ? a + (b - a) * share : b - (b - a) * (1 - share);
  const double found = share == 0.5 ? (a + b) / 2 : from_nearer;
  return is_finite(found) ? found : a * (1 - share) + b * share;
}

template <class T>
MG_INLINE double between(T a, T b, double share) {
  const double low = convert<double>(a), high = convert<double>(b);
  if constexpr (!is_float<T> && sizeof(T) == 8) {
    // Integers too large for a double are taken in two halves. Small ones' halves could cancel.
    if (low <= -0x1p53 || high >= 0x1p53) {
      return floats_between(a >> 32, b >> 32, share) * 0x1p32 +
             floats_between(u32(a), u32(b), share);
    }
  }
  return floats_between(low, high, share);
}

template <class T, class Result>
struct Quantiles {
  using Value = T;
  using Order = Ranking<T, true>;
  using Key = typename Order::Rank;

  Result* results;  // for each q, one for each slice
  bool* empties;    // flags for slices with no value, then with only NaN. It may be null
  i64 slices;
  const Wanted* wanted;
  i64 count;
  Rule rule;
  double fewer, back;

  MG_INLINE Wanted at(int number) const {
    const double* words = &wanted[number].q;
    return {load_cached(words), load_cached(words + 1), load_cached(words + 2),
            load_cached(&wanted[number].skips_nan)};
  }

  MG_INLINE Rank rank(int number, i64 values) const {
    const Wanted quantile = at(number);
    const double position = (double(values) - fewer) * quantile.q + quantile.offset - back;
    i64 rank = i64(floor(position));
    double share = position - floor(position);
    if (rule != Rule::between) {
      const bool is_past = share > 0;
      rank += rule == Rule::higher || rule == Rule::averaged ? is_past
              : rule == Rule::nearest                        ? rint(position) > position
              : rule == Rule::closest                        ? is_past || rank % 2 == 0
                                                             : false;
      share = (rule == Rule::midpoint && is_past) || (rule == Rule::averaged && !is_past) ? 0.5 : 0;
    }
    if (rank < 0 || rank >= values - 1) return {greater(lesser(rank, values - 1), i64(0)), 0};
    return {rank, share};
  }

  // `values` leaves NaN out.
  MG_INLINE void deliver(int number, i64 slice, Key low, Key high, double share, i64 values,
                         bool has_nan) const {
    const T a = Order::value(low), b = Order::value(high);
    Result result = values ? convert<Result>(a) : Result{};
    if constexpr (is_float<Result>) {
      const Wanted quantile = at(number);
      if (share != 0 && low != high) result = convert<Result>(between(a, b, share));
      if (!values) result = convert<Result>(quantile.empty);
      if (has_nan && !(values && quantile.skips_nan)) result = convert<Result>(not_a_number());
    }
    using Bits = typename Ranking<Result, true>::Bits;
    store(reinterpret_cast<Bits*>(results + number * slices + slice),
          bit_cast<Bits>(with_canonical_nan(result)));
    if (empties && number == 0) {
      store(reinterpret_cast<u8*>(empties + slice), u8(!values && !has_nan));
      store(reinterpret_cast<u8*>(empties + slices + slice), u8(!values));
    }
  }
};

}  // namespace mgreduce
