// Sums of products of two arrays' deviations from their means. The twin is in comoments.py.
#pragma once

#include "deviations.cuh"

namespace mgreduce {

// Sums of the deviations of pairs (x, y) from one of those pairs, and of their products. As a
// subtotal that cancels up to 12 bits, which only a narrow result has to spare.
template <class State>
struct ProductsFromFirst {
  double weight;
  TwoPart<double> x_first, y_first;
  double x_sum, y_sum, xx_sum, yy_sum, xy_sum;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    if (weight == 0) {
      x_first = heaviest_pivot<double>(batch, [&](int i) { return batch.value(i); }).centre;
      y_first = heaviest_pivot<double>(batch, [&](int i) { return batch.partner(i); }).centre;
    }
    const Pivot<double, typename Batch::Value> x_pivot{x_first};
    const Pivot<double, decltype(batch.partner(0))> y_pivot{y_first};
    weight += total_weight(batch);
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      if (!batch.valid(i)) continue;
      const double x = x_pivot.deviation(batch.value(i)), y = y_pivot.deviation(batch.partner(i));
      // Weighing first keeps a huge value of weight 0 from overflowing.
      const double weighed_x = x * batch.weight(i), weighed_y = y * batch.weight(i);
      x_sum += weighed_x;
      y_sum += weighed_y;
      xx_sum = fma(weighed_x, x, xx_sum);
      yy_sum = fma(weighed_y, y, yy_sum);
      xy_sum = fma(weighed_x, y, xy_sum);
    }
  }

  MG_INLINE State settled() const {
    const double divisor = weight == 0 ? 1 : weight;
    const double x_shift = x_sum / divisor, y_shift = y_sum / divisor;
    // The values' types aren't known here, and the pivot of 64-bit integers suits them all.
    return {weight,
            Pivot<double, i64>{x_first}.template plus<State::precise>(x_shift),
            Pivot<double, i64>{y_first}.template plus<State::precise>(y_shift),
            {fma(-x_shift, x_sum, xx_sum)},
            {fma(-y_shift, y_sum, yy_sum)},
            {fma(-x_shift, y_sum, xy_sum)}};
  }
};

// As `Moments`, for pairs (x, y): one pass over each batch, and one division to merge it.
template <bool Precise>
struct CoMoments {
  static constexpr bool precise = Precise;

  double weight;
  Mean<double, Precise> x_mean, y_mean;
  RunningSum<Precise> xx, yy, xy;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    merge(state_of<ProductsFromFirst<CoMoments>>(batch));
  }

  MG_INLINE void merge(const CoMoments& other) {
    const double light = lesser(weight, other.weight), heavy = greater(weight, other.weight);
    const double x_gap = x_mean.keep_heavier(other.x_mean, weight < other.weight);
    const double y_gap = y_mean.keep_heavier(other.y_mean, weight < other.weight);
    weight += other.weight;
    xx.merge(other.xx);
    yy.merge(other.yy);
    xy.merge(other.xy);
    if (light == 0) return;
    const double share = light / weight, x_step = x_gap * share, y_step = y_gap * share;
    x_mean.move(x_step);
    y_mean.move(y_step);
    xx.increase(x_step * heavy * x_gap);
    yy.increase(y_step * heavy * y_gap);
    xy.increase(x_step * heavy * y_gap);
  }

  // Infinite data may leave either sign in the sum, and always shows in a mean.
  MG_INLINE double value() const {
    return is_finite(x_mean.offset) && is_finite(y_mean.offset) ? xy.value() : not_a_number();
  }

  // The root of the two slopes' product is exactly 1 for an array with itself.
  MG_INLINE double correlation() const {
    const double covariance = value() / weight;
    const double squared = covariance / usable_variance(xx.value(), weight) *
                           (covariance / usable_variance(yy.value(), weight));
    return copysign(sqrt(squared > 1 ? 1 : squared), covariance);
  }
};

template <class Value>
struct Subtotal<CoMoments<false>, Value> : ProductsFromFirst<CoMoments<false>> {};

}  // namespace mgreduce
