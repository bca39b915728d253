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

}  // namespace mgreduce
