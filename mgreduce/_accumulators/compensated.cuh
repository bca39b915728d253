// Addition that keeps its rounding error.
#pragma once

#include "numbers.cuh"

namespace mgreduce {

// What `sum`, the rounded a + b, lost (Knuth's two-sum).
template <class Wide>
MG_INLINE Wide rounding_error(Wide a, Wide b, Wide sum) {
  const Wide b_part = sum - a;
  return (a - (sum - b_part)) + (b - b_part);
}

// An infinite total leaves NaN in its error, which must not reach the result.
MG_INLINE double corrected(double total, double error) {
  return is_finite(error) ? total + error : total;
}

MG_INLINE Complex<double> corrected(Complex<double> total, Complex<double> error) {
  return {corrected(total.real, error.real), corrected(total.imag, error.imag)};
}

template <bool Compensated>
struct RunningSum {
  double total;

  MG_INLINE void increase(double amount) { total += amount; }
  MG_INLINE void merge(const RunningSum& other) { total += other.total; }
  MG_INLINE double value() const { return total; }
};

template <>
struct RunningSum<true> {
  double total, error;

  MG_INLINE void increase(double amount) {
    const double sum = total + amount;
    error += rounding_error(total, amount, sum);
    total = sum;
  }
  MG_INLINE void merge(const RunningSum& other) {
    increase(other.total);
    error += other.error;
  }
  MG_INLINE void scale(double power_of_two) {
    total *= power_of_two;
    error *= power_of_two;
  }
  MG_INLINE double value() const { return corrected(total, error); }
};

}  // namespace mgreduce
