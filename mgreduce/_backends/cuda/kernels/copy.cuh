// Writes a node's values out as they are, for a later kernel of a split expression.
#pragma once

#include "numbers.cuh"

namespace mgreduce {

// The accumulator of a slice with one element.
template <class T>
struct Sole {
  Array<u64, (sizeof(T) + 7) / 8> words;

  MG_INLINE void merge(const Sole& other) {
#pragma unroll
    for (int w = 0; w < int(sizeof(words) / 8); ++w) words[w] |= other.words[w];
  }

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      const T value = batch.value(i);
      if (batch.valid(i)) memcpy(&words, &value, sizeof(T));
    }
  }
};

struct alignas(8) SoleValue {
  template <class T>
  MG_INLINE T apply(const Sole<T>& state) const {
    T value;
    memcpy(&value, &state.words, sizeof(T));
    return value;
  }
};

}  // namespace mgreduce
