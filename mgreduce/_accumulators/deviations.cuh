// Means, and deviations from them, that keep their digits when the data lies far from zero. The
// twin is in deviations.py.
#pragma once

#include "compensated.cuh"
#include "subtotal.cuh"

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
    return {widen(x & ~T(0x7ff)), double(i32(x & 0x7ff))};
  } else {
    return {convert<Wide>(x), Wide{}};
  }
}

// A mean, held as `pivot` + `offset` so that differences keep their digits. `Precise` is for
// float64 results.
template <class Wide, bool Precise>
struct Mean {
  Wide pivot, offset;

  // Becomes the heavier of the two means, and gives the gap from there to the lighter.
  MG_INLINE Wide keep_heavier(const Mean& other, bool other_is_heavier) {
    Wide gap = (other.pivot - pivot) + (other.offset - offset);
    if (other_is_heavier) {
      *this = other;
      gap = gap * -1.0;
    }
    return gap;
  }

  MG_INLINE void move(Wide step) {
    offset = offset + step;
    if constexpr (Precise) {
      const Wide mean = pivot + offset;
      offset = rounding_error(pivot, offset, mean);
      pivot = mean;
    }
  }
};

// The value that a batch is measured from.
template <class Wide, class Value>
struct Pivot {
  TwoPart<Wide> centre;

  MG_INLINE Wide deviation(Value value) const {
    const auto x = two_parts<Wide>(value);
    if constexpr (exceeds_double<Value>) {
      return (x.high - centre.high) + (x.low - centre.low);
    } else {
      return x.high - centre.high;
    }
  }

  template <bool Precise>
  MG_INLINE Mean<Wide, Precise> plus(Wide shift) const {
    if constexpr (exceeds_double<Value>) {
      // The offset keeps more digits the smaller it is.
      const double nearest = centre.high + centre.low;
      return {nearest, centre.low - (nearest - centre.high) + shift};
    } else {
      return {centre.high, shift};
    }
  }
};

// The heaviest value can't lie far from the mean without adding to the result. So sums about it
// cancel no more bits than it takes to count the values.
template <class Batch, class Read>
MG_INLINE auto heaviest_value(const Batch& batch, Read&& value) {
  decltype(value(0)) heaviest{};
  double most = 0;
#pragma unroll
  for (int i = Batch::size - 1; i >= 0; --i) {
    if (batch.valid(i) && (!Batch::weighted || batch.weight(i) >= most)) {
      heaviest = value(i);
      most = batch.weight(i);
    }
  }
  return heaviest;
}

template <class Wide, class Value>
MG_INLINE Pivot<Wide, Value> pivot_at(Value value) {
  return {two_parts<Wide>(value)};
}

template <class Wide, class Batch, class Read>
MG_INLINE auto heaviest_pivot(const Batch& batch, Read&& value) {
  return pivot_at<Wide>(heaviest_value(batch, value));
}

// The start of a subtotal that measures all its values from the first. That cancels up to 12 bits,
// which only a narrow result has to spare.
template <class Wide, class Value>
struct FromFirst {
  int count;
  Value first;

  // Gives each value's deviation, which is 0 for one that doesn't count.
  template <class Batch>
  MG_INLINE auto measure(const Batch& batch) {
    if (count == 0) first = heaviest_value(batch, [&](int i) { return batch.value(i); });
    count += batch.count();
    return [&batch, first = first, pivot = pivot_at<Wide>(first)](int i) {
      return pivot.deviation(batch.value_or(i, first));
    };
  }

  MG_INLINE double reciprocal() const { return 1 / double(greater(count, 1)); }
};

// A constant for a full batch without weights or filters, so that nothing divides by it.
template <class Batch>
MG_INLINE double total_weight(const Batch& batch) {
  if constexpr (Batch::weighted) {
    return pairwise_sum<Batch::size>([&](int i) { return batch.valid(i) ? batch.weight(i) : 0; });
  } else {
    return batch.count();
  }
}

// What a correlation, skewness or kurtosis divides by. It is NaN for a constant, and where squares
// may have overflowed or lost digits to underflow.
MG_INLINE double usable_variance(double squares, double weight) {
  const double variance = squares / weight;
  return power_of_two(-1000) <= variance && variance <= power_of_two(1000) ? variance
                                                                           : not_a_number();
}

}  // namespace mgreduce
