// The sum of squared deviations from the mean. The twin is in moments.py.
#pragma once

#include "compensated.cuh"

namespace mgreduce {

// A number as `high` + `low`. Only 64-bit integers need both.
template <class Wide>
struct TwoPart {
  Wide high, low;
};

template <class T>
constexpr bool exceeds_double = same<T, i64> || same<T, u64>;

template <class Wide, class T>
MG_INLINE TwoPart<Wide> two_parts(T x) {
  if constexpr (exceeds_double<T>) {
    return {double(x & ~T(0x7ff)), double(i32(x & 0x7ff))};
  } else {
    return {convert<Wide>(x), Wide{}};
  }
}

MG_INLINE double dot(double x, double y) { return x * y; }
MG_INLINE double dot(Complex<double> x, Complex<double> y) {
  return x.real * y.real + x.imag * y.imag;
}

MG_INLINE double plus_square(double sum, double x) { return fma(x, x, sum); }
MG_INLINE double plus_square(double sum, Complex<double> z) {
  return plus_square(plus_square(sum, z.real), z.imag);
}

template <bool Compensated>
struct Squares {
  double total;

  MG_INLINE void increase(double amount) { total += amount; }
  MG_INLINE void merge(const Squares& other) { total += other.total; }
  MG_INLINE double value() const { return total; }
};

template <>
struct Squares<true> {
  double total, error;

  MG_INLINE void increase(double amount) {
    const double sum = total + amount;
    error += rounding_error(total, amount, sum);
    total = sum;
  }
  MG_INLINE void merge(const Squares& other) {
    increase(other.total);
    error += other.error;
  }
  MG_INLINE double value() const { return corrected(total, error); }
};

// Each batch is measured from one of its values, and joins the state by Chan's merge. The mean is
// held as `pivot` + `offset`, so that differences of means keep their digits when the data lies far
// from zero. `Precise` is for float64 results.
template <class Wide, bool Precise>
struct Moments {
  double weight;
  Wide pivot, offset;
  Squares<Precise> squares;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    using Value = typename Batch::Value;
    // The pivot is the heaviest value, which can't lie far from the mean without adding to the
    // result.
    Value heaviest{};
    double most = 0;
#pragma unroll
    for (int i = Batch::size - 1; i >= 0; --i) {
      if (batch.valid(i) && (!Batch::weighted || batch.weight(i) >= most)) {
        heaviest = batch.value(i);
        most = batch.weight(i);
      }
    }
    const auto centre = two_parts<Wide>(heaviest);
    const auto deviation = [&](int i) {
      const auto x = two_parts<Wide>(batch.value(i));
      if constexpr (exceeds_double<Value>) {
        return (x.high - centre.high) + (x.low - centre.low);
      } else {
        return x.high - centre.high;
      }
    };

    double total = 0, spread = 0;
    Wide moment{}, shift;
    if constexpr (Batch::weighted) {
      total =
          pairwise_sum<Batch::size>([&](int i) { return batch.valid(i) ? batch.weight(i) : 0; });
      moment = pairwise_sum<Batch::size>(
          [&](int i) { return batch.valid(i) ? deviation(i) * batch.weight(i) : Wide{}; });
      shift = total == 0 ? Wide{} : moment / total;
      spread = pairwise_sum<Batch::size>([&](int i) {
        // Weighing first keeps a huge value of weight 0 from overflowing.
        const Wide gap = deviation(i) - shift;
        return batch.valid(i) ? dot(gap * batch.weight(i), gap) : 0;
      });
    } else {
      // One pass will do: an outlying pivot cancels no more bits than it takes to count a batch.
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
    if constexpr (exceeds_double<Value>) {
      // The offset keeps more digits the smaller it is.
      const double nearest = centre.high + centre.low;
      join(total, nearest, centre.low - (nearest - centre.high) + shift, spread);
    } else {
      join(total, centre.high, shift, spread);
    }
  }

  MG_INLINE void merge(const Moments& other) {
    join(other.weight, other.pivot, other.offset, 0);
    squares.merge(other.squares);
  }

  MG_INLINE double value() const { return squares.value(); }

  // The heavier side's mean moves towards the lighter one's.
  MG_INLINE void join(double more, Wide its_pivot, Wide its_offset, double spread) {
    const double light = lesser(weight, more), heavy = greater(weight, more);
    Wide gap = (its_pivot - pivot) + (its_offset - offset);
    if (weight < more) {
      pivot = its_pivot;
      offset = its_offset;
      gap = gap * -1.0;
    }
    weight += more;
    if (light != 0) {
      const double share = light / weight;
      offset = offset + gap * share;
      spread += squared_magnitude(gap) * (heavy * share);
      if constexpr (Precise) {
        const Wide mean = pivot + offset;
        offset = rounding_error(pivot, offset, mean);
        pivot = mean;
      }
    }
    squares.increase(spread);
  }
};

}  // namespace mgreduce
