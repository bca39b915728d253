// Merges a state into one that other threads merge into as well.
#pragma once

#include "extremum.cuh"
#include "sum.cuh"
#include "terms.cuh"

namespace mgreduce {

// These accumulators merge a word at a time, and so need no lock.

// Shared memory adds only 32 bits in one step. No block counts further.
template <bool InShared>
MG_INLINE void merge_words(Count* target, const Count& state) {
  using Word = Either<InShared, u32, u64>;
  atomic_add(reinterpret_cast<Word*>(target), Word(state.total));
}

template <bool InShared>
MG_INLINE void merge_words(IntegerSum* target, const IntegerSum& state) {
  atomic_add(&target->total, state.total);
}

template <bool InShared>
MG_INLINE void merge_words(LongSum* target, const LongSum& state) {
  const u64 low = atomic_add(&target->low, state.low) + state.low;
  const u64 high = state.high + (low < state.low);
  if (high) atomic_add(reinterpret_cast<u64*>(&target->high), high);
}

template <bool InShared>
MG_INLINE void merge_words(WideSum<double>* target, const WideSum<double>& state) {
  atomic_add(&target->total, state.total);
}

template <bool InShared>
MG_INLINE void merge_words(CompensatedSum<double>* target, const CompensatedSum<double>& state) {
  const double before = atomic_add(&target->total, state.total);
  const double error = state.error + rounding_error(before, state.total, before + state.total);
  if (error != 0) atomic_add(&target->error, error);
}

template <bool InShared, class Sum>
MG_INLINE void merge_words(SumOfSquares<Sum>* target, const SumOfSquares<Sum>& state) {
  merge_words<InShared>(&target->sum, state.sum);
}

template <bool InShared, class T, bool Largest>
MG_INLINE auto merge_words(Extremum<T, Largest>* target, const Extremum<T, Largest>& state)
    -> decltype(void(u64(state.rank))) {
  using Rank = typename Extremum<T, Largest>::Rank;
  atomic_max(reinterpret_cast<Rank*>(target), Rank(state.rank));
}

template <class Accumulator, class = void>
constexpr bool merges_by_words = false;
template <class Accumulator>
constexpr bool merges_by_words<
    Accumulator, decltype(merge_words<true>(static_cast<Accumulator*>(nullptr), Accumulator{}))> =
    true;

template <class StateType>
constexpr bool needs_lock = false;
template <class... Accumulators>
constexpr bool needs_lock<State<Accumulators...>> = !(merges_by_words<Accumulators> && ...);

template <bool InShared, class... Accumulators>
MG_INLINE void merge_at(State<Accumulators...>* target, const State<Accumulators...>& state,
                        u32* lock) {
  using StateType = State<Accumulators...>;
  if constexpr (needs_lock<StateType>) {
    // Each access to global memory is a trip of its own, so those are as wide as can be.
    using Word = Either<!InShared && sizeof(StateType) % 16 == 0, uint4, u64>;
    constexpr int words = sizeof(StateType) / sizeof(Word);
    // Without the vote the compiler moves the work behind the loop, where a lane with the lock
    // waits for those without.
    const u32 lanes = active_lanes();
    for (bool waiting = true; true_for_any(lanes, waiting);) {
      if (!waiting || !try_lock<InShared>(lock)) continue;
      Word* address = reinterpret_cast<Word*>(target);
      Array<Word, words> stored;
#pragma unroll
      for (int w = 0; w < words; ++w) stored[w] = load_fresh<InShared>(address + w);
      auto merged = bit_cast<StateType>(stored);
      merge(merged, state);
      stored = bit_cast<Array<Word, words>>(merged);
#pragma unroll
      for (int w = 0; w < words; ++w) store_fresh<InShared>(address + w, stored[w]);
      unlock<InShared>(lock);
      waiting = false;
    }
  } else {
    static_for<sizeof...(Accumulators)>([&](auto term) {
      constexpr int t = decltype(term)::value;
      merge_words<InShared>(&get<t>(*target), get<t>(state));
    });
  }
}

}  // namespace mgreduce
