// Formulas turn finished states into results. The twins are in formulas.py.
#pragma once

#include "numbers.cuh"

namespace mgreduce {

struct ValueOf {
  template <class Accumulator>
  static MG_INLINE auto apply(const Accumulator& state) {
    return state.value();
  }
};

}  // namespace mgreduce
