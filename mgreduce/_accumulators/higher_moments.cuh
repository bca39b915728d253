// Sums of the second to fourth powers of deviations from the mean. The twin is in
// higher_moments.py.
#pragma once

#include "deviations.cuh"

namespace mgreduce {

struct BatchSums {
  double first, second, third, fourth;
};

// The sums of cubes and fourth powers are scaled by `unit`. The compiler drops any that are unused.
template <bool ZeroIfInvalid = false, class Batch, class Deviation>
MG_INLINE BatchSums sum_powers(const Batch& batch, Deviation&& deviation, double unit = 1) {
  BatchSums sums{};
#pragma unroll
  for (int i = 0; i < Batch::size; ++i) {
    if (!ZeroIfInvalid && !batch.valid(i)) continue;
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

  // Sets the squares, and rescales the other two sums to the unit that follows from them.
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

  // Moving sums from a pivot to the mean saves further passes, but cancels a few bits.
  static MG_INLINE PowerSums about_mean(const BatchSums& sums, double shift) {
    const auto [first, second, third, fourth] = sums;
    PowerSums moved{};
    const double squares = moved.squares.total = fma(-shift, first, second);
    moved.cubes.total = fma(-shift, fma(2.0, squares, second), third) * moved.unit();
    moved.fourths.total =
        fma(-shift, fma(-3 * shift, second + squares, 4 * third), fourth) * moved.unit();
    return moved;
  }

  // Both sides must be measured from the same point.
  MG_INLINE void merge(PowerSums other) {
    auto both = squares;
    both.merge(other.squares);
    set_squares(both);
    other.set_squares(both);
    cubes.merge(other.cubes);
    fourths.merge(other.fourths);
  }
};

template <bool Precise, class Value>
struct ExactPowers;

// As `Moments`, with Pébay's merge: both sides are measured anew from their joint mean.
template <bool Precise>
struct HigherMoments {
  double weight;
  Mean<double, Precise> mean;
  PowerSums<Precise> sums;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    if constexpr (Batch::is_first) {
      *this = of(batch);
    } else {
      merge(of(batch));
    }
  }

  template <class Batch>
  static MG_INLINE HigherMoments of(const Batch& batch) {
    using Value = typename Batch::Value;
    // Rounded sums of more values would cancel more bits than a float64 result has to spare.
    if constexpr (Precise && is_short_integer<Value> && !Batch::weighted && Batch::size > 32) {
      return state_of<ExactPowers<Precise, Value>>(batch);
    }
    const auto pivot = heaviest_pivot<double>(batch, [&](int i) { return batch.value(i); });
    const auto deviation = [&](int i) { return pivot.deviation(batch.value(i)); };
    const double total = total_weight(batch), divisor = total == 0 ? 1 : total;
    const BatchSums from_pivot = sum_powers(batch, deviation);
    const double shift =
        Batch::weighted ? from_pivot.first / divisor : from_pivot.first * (1 / divisor);

    PowerSums<Precise> central{};
    // A narrow result has bits to spare, and so do the nearly exact sums of small integers.
    if constexpr (!Precise || (!Batch::weighted && sizeof(Value) <= 2)) {
      central = PowerSums<Precise>::about_mean(from_pivot, shift);
    } else if constexpr (!Batch::weighted && !same<Value, double>) {
      const BatchSums sums = sum_powers(batch, [&](int i) { return deviation(i) - shift; });
      central.squares.total = sums.second;  // no other type's powers can overflow
      central.cubes.total = sums.third * central.unit();
      central.fourths.total = sums.fourth * central.unit();
    } else {
      const auto from_mean = [&](int i) { return deviation(i) - shift; };
      central.squares.total = sum_powers(batch, from_mean).second;
      const BatchSums scaled = sum_powers(batch, from_mean, central.unit());
      central.cubes.total = scaled.third;
      central.fourths.total = scaled.fourth;
    }
    return {total, pivot.template plus<Precise>(shift), central};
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

  MG_INLINE double skewness() const { return per_square(sums.cubes, sqrt(variance())); }

  // Pearson's kurtosis, which is 3 for a normal distribution.
  MG_INLINE double value() const { return per_square(sums.fourths, variance()); }

  MG_INLINE double variance() const { return usable_variance(sums.squares.value(), weight); }

  MG_INLINE double per_square(const RunningSum<Precise>& powers, double further) const {
    return powers.value() / (sums.squares.value() * sums.unit() * further);
  }
};

template <class Value>
struct PowersFromFirst : FromFirst<double, Value> {
  BatchSums sums;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    const BatchSums added = sum_powers<true>(batch, this->measure(batch));
    sums = {sums.first + added.first, sums.second + added.second, sums.third + added.third,
            sums.fourth + added.fourth};
  }

  MG_INLINE HigherMoments<false> settled() const {
    const double shift = sums.first * this->reciprocal();
    return {double(this->count), pivot_at<double>(this->first).template plus<false>(shift),
            PowerSums<false>::about_mean(sums, shift)};
  }
};

// Exact sums of powers, which are moved exactly to the integer nearest the mean. No value lies nearer
// the mean than that, so the last step cancels next to nothing.
template <bool Precise, class Value>
struct ExactPowers {
  // Measured from here, eight fourth powers add up within four times the bits of a value.
  static constexpr int origin =
      is_signed<Value> || same<Value, bool> ? 0 : 1 << (8 * sizeof(Value) - 1);

  int count;
  i32 total;
  typename IntegerSums<Value>::Squares squares;
  i64 cubes;
  u64 fourths, upper_fourths;  // the latter count 2^32 each, and only 16-bit values need them

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    static_assert(Batch::size <= 512, "a batch's cubes of bytes must add up within 32 bits");
    Either<sizeof(Value) == 1, i32, i64> batch_cubes = 0;
    decltype(squares) eight = 0;
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      const i32 x = integer_or(batch, i, origin) - origin, square = x * x;
      total += x;
      squares += u32(square);
      batch_cubes += decltype(batch_cubes)(square) * x;
      eight += decltype(eight)(u32(square)) * u32(square);
      if (i % 8 == 7 || i == Batch::size - 1) {
        fourths += u32(eight);
        upper_fourths += u64(eight) >> 32;
        eight = 0;
      }
    }
    count += batch.count();
    cubes += batch_cubes;
  }

  template <class T>
  MG_INLINE Array<T, 4> about(T m) const {
    Array<T, 4> sums{T(total), T(squares), T(cubes), T(fourths) + T(upper_fourths) * T(1ull << 32)};
    T zeroth = count;
#pragma unroll
    for (int lowest = 0; lowest < 4; ++lowest) {
#pragma unroll
      for (int k = 3; k >= lowest; --k) sums[k] -= m * (k ? sums[k - 1] : zeroth);
    }
    return sums;
  }

  MG_INLINE HigherMoments<Precise> settled() const {
    const double reciprocal = 1 / double(greater(count, 1));
    const double nearest = rint(total * reciprocal);
    const auto exact = about(u64(i64(i32(nearest))));
    BatchSums sums{double(i32(exact[0])), double(exact[1]), double(i64(exact[2])), double(exact[3])};
    if constexpr (sizeof(Value) == 2) {
      // Fourth powers take up to 79 bits. An estimate tells how often their sum wrapped.
      sums.fourth += rint((about(nearest)[3] - sums.fourth) * 0x1p-64) * 0x1p64;
    }
    const double shift = sums.first * reciprocal;
    return {double(count), {nearest + origin, shift}, PowerSums<Precise>::about_mean(sums, shift)};
  }
};

template <bool Precise, class Value>
struct Subtotal<HigherMoments<Precise>, Value>
    : Either<is_short_integer<Value>, ExactPowers<Precise, Value>,
             Either<Precise, Itself<HigherMoments<Precise>>, PowersFromFirst<Value>>> {};

}  // namespace mgreduce
