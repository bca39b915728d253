// The sum of squared deviations from the mean. The twin is in moments.py.
#pragma once

#include "deviations.cuh"

namespace mgreduce {

MG_INLINE double dot(double x, double y) { return x * y; }
MG_INLINE double dot(Complex<double> x, Complex<double> y) {
  return x.real * y.real + x.imag * y.imag;
}

MG_INLINE double plus_square(double sum, double x) { return fma(x, x, sum); }
MG_INLINE double plus_square(double sum, Complex<double> z) {
  return plus_square(plus_square(sum, z.real), z.imag);
}

// Where a deviation or a mean of finite values overflows, so do the squares, but the arithmetic
// leaves NaN. Data that isn't finite keeps its NaN in another term.
MG_INLINE double infinite_if_nan(double squares) { return squares == squares ? squares : infinity(); }

// Notes values that aren't finite, for the types whose deviations can overflow.
template <class Value>
struct OverflowGuard {
  static constexpr bool is_needed = same<Value, double> || same<Value, Complex<double>>;

  double zero_or_nan;

  MG_INLINE void see(double x) { zero_or_nan = fma(x, 0.0, zero_or_nan); }
  MG_INLINE void see(Complex<double> z) {
    see(z.real);
    see(z.imag);
  }

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    if constexpr (is_needed) {
#pragma unroll
      for (int i = 0; i < Batch::size; ++i) see(batch.value_or(i, Value{}));
    }
  }

  MG_INLINE double checked(double squares) const {
    return is_needed ? infinite_if_nan(squares) + zero_or_nan : squares;
  }
};

template <class State, class Wide, class Value>
struct SquaresFromFirst : FromFirst<Wide, Value> {
  Wide moment;
  double spread;
  OverflowGuard<Value> guard;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    const auto deviation = this->measure(batch);
    guard.add(batch);
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      moment = moment + deviation(i);
      spread = plus_square(spread, deviation(i));
    }
  }

  MG_INLINE State settled() const {
    const Wide shift = moment * this->reciprocal();
    const auto mean = pivot_at<Wide>(this->first).template plus<State::precise>(shift);
    return {double(this->count), mean, {guard.checked(spread - dot(shift, moment))}};
  }
};

template <class State, class Value>
struct ExactSquares : IntegerSums<Value> {
  int count;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    IntegerSums<Value>::add(batch);
    count += batch.count();
  }

  MG_INLINE State settled() const {
    const double n = count, total = this->total, reciprocal = 1 / double(greater(count, 1));
    // An integer pivot leaves a constant no remainder, so its means agree whatever their counts.
    const double mean = rint(total * reciprocal), rest = fma(-mean, n, total) * reciprocal;
    const i64 scaled = i64(u64(this->squares) * u32(count)) - i64(this->total) * this->total;
    return {n, {mean, rest}, {widen(scaled) * reciprocal}};
  }
};

// Each batch is measured from one of its values, and joins the state by Chan's merge. `Precise` is
// for float64 results.
template <class Wide, bool Precise>
struct Moments {
  static constexpr bool precise = Precise;

  template <class Value>
  using Sums = Either<is_short_integer<Value>, ExactSquares<Moments, Value>,
                      SquaresFromFirst<Moments, Wide, Value>>;

  double weight;
  Mean<Wide, Precise> mean;
  RunningSum<Precise> squares;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    const Moments added = of(batch);
    if constexpr (Batch::is_first) {
      *this = added;
    } else {
      join(added.weight, added.mean, added.squares.total);
    }
  }

  template <class Batch>
  static MG_INLINE Moments of(const Batch& batch) {
    if constexpr (Batch::weighted) {
      const auto pivot = heaviest_pivot<Wide>(batch, [&](int i) { return batch.value(i); });
      const auto deviation = [&](int i) { return pivot.deviation(batch.value(i)); };
      const double total = total_weight(batch);
      const Wide moment = pairwise_sum<Batch::size>(
          [&](int i) { return batch.valid(i) ? deviation(i) * batch.weight(i) : Wide{}; });
      const Wide shift = total == 0 ? Wide{} : moment / total;
      const double spread = pairwise_sum<Batch::size>([&](int i) {
        // Weighing first keeps a huge value of weight 0 from overflowing.
        const Wide gap = deviation(i) - shift;
        return batch.valid(i) ? dot(gap * batch.weight(i), gap) : 0;
      });
      OverflowGuard<typename Batch::Value> guard{};
      guard.add(batch);
      return {total, pivot.template plus<Precise>(shift), {guard.checked(spread)}};
    } else {
      return state_of<Sums<typename Batch::Value>>(batch);
    }
  }

  MG_INLINE void merge(const Moments& other) {
    join(other.weight, other.mean, 0);
    squares.merge(other.squares);
  }

  MG_INLINE double value() const { return squares.value(); }

  // The heavier side's mean moves towards the lighter one's.
  MG_INLINE void join(double more, Mean<Wide, Precise> its_mean, double spread) {
    const double light = lesser(weight, more), heavy = greater(weight, more);
    const Wide gap = mean.keep_heavier(its_mean, weight < more);
    weight += more;
    if (light != 0) {
      const double share = light / weight;
      mean.move(gap * share);
      spread += infinite_if_nan(squared_magnitude(gap) * (heavy * share));
    }
    squares.increase(spread);
  }
};

template <class Wide, bool Precise, class Value>
struct Subtotal<Moments<Wide, Precise>, Value>
    : Either<is_short_integer<Value> || !Precise,
             typename Moments<Wide, Precise>::template Sums<Value>,
             Itself<Moments<Wide, Precise>>> {};

}  // namespace mgreduce
