// Gives a state's own bytes as results. The twin is in state_words.py.
#pragma once

#include "numbers.cuh"

namespace mgreduce {

template <int Number>
struct alignas(8) StateWord {
  template <class Accumulator>
  MG_INLINE u64 apply(const Accumulator& state) const {
    return bit_cast<Array<u64, sizeof(Accumulator) / 8>>(state)[Number];
  }
};

}  // namespace mgreduce
