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

// Each batch is measured from one of its values, and joins the state by Chan's merge. `Precise` is
// for float64 results.
template <class Wide, bool Precise>
struct Moments {
  double weight;
  Mean<Wide, Precise> mean;
  RunningSum<Precise> squares;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    using Value = typename Batch::Value;
    const auto pivot = heaviest_pivot<Wide>(batch, [&](int i) { return batch.value(i); });
    const auto deviation = [&](int i) { return pivot.deviation(batch.value(i)); };

    double total = 0, spread = 0;
    Wide moment{}, shift;
    if constexpr (Batch::weighted) {
      total = total_weight(batch);
      moment = pairwise_sum<Batch::size>(
          [&](int i) { return batch.valid(i) ? deviation(i) * batch.weight(i) : Wide{}; });
      shift = total == 0 ? Wide{} : moment / total;
      spread = pairwise_sum<Batch::size>([&](int i) {
        // Weighing first keeps a huge value of weight 0 from overflowing.
        const Wide gap = deviation(i) - shift;
        return batch.valid(i) ? dot(gap * batch.weight(i), gap) : 0;
      });
    } else {
      int count = 0;
#pragma unroll
      for (int i = 0; i < Batch::size; ++i) {
        if (!batch.valid(i)) continue;
        ++count;
        moment = moment + deviation(i);
        spread = plus_square(spread, deviation(i));
      }
      total = count;
      shift = moment / double(greater(count, 1));
      // Squares that overflow stay infinite. Only infinite data gives NaN.
      const bool overflowed = sizeof(Value) == sizeof(Wide) && spread == infinity();
      spread -= overflowed ? squared_magnitude(shift * 0.0) : squared_magnitude(shift) * total;
    }
    join(total, pivot.template plus<Precise>(shift), spread);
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
      spread += squared_magnitude(gap) * (heavy * share);
    }
    squares.increase(spread);
  }
};

}  // namespace mgreduce
