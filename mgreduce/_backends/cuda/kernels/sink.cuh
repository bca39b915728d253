// Writes finished states: as results in their own dtypes, or as a partial.
#pragma once

#include "loader.cuh"
#include "terms.cuh"

namespace mgreduce {

template <int Bytes, bool Stays = false, class T>
MG_INLINE void write(i64 address, const T& item) {
  const auto words = bit_cast<Array<Word<Bytes>, sizeof(T) / Bytes>>(item);
#pragma unroll
  for (int i = 0; i < int(sizeof(T) / Bytes); ++i) {
    Word<Bytes>* const target = reinterpret_cast<Word<Bytes>*>(address) + i;
    Stays ? store_cached(target, words[i]) : store(target, words[i]);
  }
}

enum class Writes : i64 { results, partial, merged_partial };

template <class... Outputs>
struct Sink {
  Tuple<Outputs...> outputs;
  // The address of each result, or only the partial's. A negated one points to a flag, which is set
  // if any of a boolean result is true.
  i64 addresses[sizeof...(Outputs)];
  Writes writes;
  i64 states_per_split;

  // Delivers `Count` states to elements offset, offset + stride, ... of the output, but for the
  // first `skip`.
  template <int Count, bool OnlyResults = false, class StateType>
  MG_INLINE void deliver(const StateType* states, i64 offset, i64 stride, int skip,
                         int split) const {
    if (OnlyResults || writes == Writes::results) {
      static_for<sizeof...(Outputs)>([&](auto output) {
        constexpr int k = decltype(output)::value;
        write_results<Count>(get<k>(outputs), addresses[k], states, offset, stride, skip);
      });
    } else if constexpr (!OnlyResults) {
      write_partial<Count>(states, offset, stride, skip, split);
    }
  }

  template <int Count, class StateType>
  MG_INLINE void write_partial(const StateType* states, i64 offset, i64 stride, int skip,
                               int split) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i < skip) continue;
      const i64 element = split * states_per_split + offset + i * stride;
      const i64 address = addresses[0] + element * i64(sizeof(StateType));
      StateType state = states[i];
      if (writes == Writes::merged_partial) merge(state, read<StateType, 8, true>(address));
      write<8>(address, state);
    }
  }

  template <int Count, class Out, class StateType>
  static MG_INLINE void write_results(const Out& output, i64 base, const StateType* states,
                                      i64 offset, i64 stride, int skip) {
    constexpr int size = sizeof(typename Out::Result);
    constexpr int vector = (size * Count | 16) & -(size * Count | 16);
    Array<typename Out::Result, Count> results;
#pragma unroll
    for (int i = 0; i < Count; ++i) results[i] = output.finalize(states[i]);
    if constexpr (same<typename Out::Result, bool>) {
      if (base < 0) {
        bool any = false;
#pragma unroll
        for (int i = 0; i < Count; ++i) any |= results[i];
        if (any) write<1>(-base, true);
        return;
      }
    }
    const i64 address = base + offset * size;
    const i64 lowest = address - (Count - 1) * size;
    if (vector > size && stride == 1 && skip == 0 && address % vector == 0) {
      write<vector>(address, results);
    } else if (vector > size && stride == -1 && skip == 0 && lowest % vector == 0) {
      auto reversed = results;
#pragma unroll
      for (int i = 0; i < Count; ++i) reversed[i] = results[Count - 1 - i];
      write<vector>(lowest, reversed);
    } else if (Count > 1 && stride == 1 && skip == 0) {
      write<size>(address, results);
    } else {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        if (i >= skip) write<size>(address + i * stride * size, results[i]);
      }
    }
  }
};

}  // namespace mgreduce
