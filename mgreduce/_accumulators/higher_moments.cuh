// Sums of the second to fourth powers of deviations from the mean. The twin is in
// higher_moments.py.
#pragma once

#include "deviations.cuh"

namespace mgreduce {

struct BatchSums {
  double first, second, third, fourth;
};

// The last two sums are times `unit`. The compiler drops those that a caller doesn't use.
template <class Batch, class Deviation>
MG_INLINE BatchSums sum_powers(const Batch& batch, Deviation&& deviation, double unit = 1) {
  BatchSums sums{};
#pragma unroll
  for (int i = 0; i < Batch::size; ++i) {
    if (!batch.valid(i)) continue;
    // Weighing first keeps a huge value of weight 0 from overflowing.
    const double x = deviation(i), weighed = x * batch.weight(i), square = weighed * x;
    sums.first += weighed;
    sums.second += square;
    sums.third = fma(square * unit, x, sums.third);
    sums.fourth = Batch::weighted ? fma(square * unit * x, x, sums.fourth)
                                  : fma(square * unit, square, sums.fourth);
  }
  return sums;
}

// Fourth powers of float64 values would overflow long before their squares. So with `Precise`,
// `cubes` and `fourths` are held times `unit()`, a power of two near 1 / `squares`.
template <bool Precise>
struct PowerSums {
  RunningSum<Precise> squares, cubes, fourths;

  MG_INLINE int exponent() const {
    const int biased = int(bit_cast<u64>(squares.total) >> 52 & 0x7ff);
    return lesser(greater(biased - 1023, -1022), 1022);
  }

  MG_INLINE double unit() const { return Precise ? power_of_two(-exponent()) : 1; }

  // The other two sums follow it to its unit.
  MG_INLINE void set_squares(const RunningSum<Precise>& grown) {
    const double before = power_of_two(exponent());
    squares = grown;
    if constexpr (Precise) {
      cubes.scale(before * unit());
      fourths.scale(before * unit());
    }
  }

  // Measures from a point that lies `distance` below the mean, by the binomial theorem.
  MG_INLINE void recentre(double weight, double distance) {
    const double spread = weight * distance * distance, before = squares.total;
    auto grown = squares;
    grown.increase(spread);
    set_squares(grown);
    const double old = before * unit(), added = spread * unit();
    fourths.increase(distance * fma(distance, fma(6.0, old, added), 4 * cubes.total));
    cubes.increase(distance * fma(3.0, old, added));
  }

  // Both are measured from the same point.
  MG_INLINE void merge(PowerSums other) {
    auto both = squares;
    both.merge(other.squares);
    set_squares(both);
    other.set_squares(both);
    cubes.merge(other.cubes);
    fourths.merge(other.fourths);
  }
};

// As `Moments`, with Pébay's merge: both sides are measured anew from their joint mean.
template <bool Precise>
struct HigherMoments {
  double weight;
  Mean<double, Precise> mean;
  PowerSums<Precise> sums;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    const auto pivot = heaviest_pivot<double>(batch, [&](int i) { return batch.value(i); });
    const auto deviation = [&](int i) { return pivot.deviation(batch.value(i)); };
    const double total = total_weight(batch);
    const auto [first, second, third, fourth] = sum_powers(batch, deviation);
    const double shift = first / (total == 0 ? 1 : total);

    PowerSums<Precise> own{};
    // Moving sums from the pivot to the mean saves further passes, but cancels a few bits. A narrow
    // result has those to spare, and so do the nearly exact sums of small integers.
    if constexpr (!Precise || (!Batch::weighted && sizeof(typename Batch::Value) <= 2)) {
      const double squares = own.squares.total = fma(-shift, first, second);
      own.cubes.total = fma(-shift, fma(2.0, squares, second), third) * own.unit();
      own.fourths.total =
          fma(-shift, fma(-3 * shift, second + squares, 4 * third), fourth) * own.unit();
    } else {
      const auto from_mean = [&](int i) { return deviation(i) - shift; };
      own.squares.total = sum_powers(batch, from_mean).second;
      const BatchSums scaled = sum_powers(batch, from_mean, own.unit());
      own.cubes.total = scaled.third;
      own.fourths.total = scaled.fourth;
    }
    merge({total, pivot.template plus<Precise>(shift), own});
  }

  MG_INLINE void merge(HigherMoments other) {
    const bool other_is_heavier = weight < other.weight;
    const double light = other_is_heavier ? weight : other.weight, both = weight + other.weight;
    const double gap = mean.keep_heavier(other.mean, other_is_heavier);
    if (light != 0) {
      const double step = gap * (light / both), rest = gap - step;
      mean.move(step);
      sums.recentre(weight, other_is_heavier ? rest : -step);
      other.sums.recentre(other.weight, other_is_heavier ? -step : rest);
    }
    weight = both;
    sums.merge(other.sums);
  }

  MG_INLINE double skewness() const { return per_square(sums.cubes) / sqrt(variance()); }

  // Pearson's kurtosis, which is 3 for a normal distribution.
  MG_INLINE double value() const { return per_square(sums.fourths) / variance(); }

  MG_INLINE double variance() const { return usable_variance(sums.squares.value(), weight); }

  MG_INLINE double per_square(const RunningSum<Precise>& powers) const {
    return powers.value() / (sums.squares.value() * sums.unit());
  }
};

}  // namespace mgreduce
