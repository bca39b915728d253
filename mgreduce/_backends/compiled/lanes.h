// Loops over lanes, written so that the compiler turns them into vector instructions.
#pragma once

#include "intrinsics.cuh"  // first, since the other headers take CUDA's keywords for granted
#include "terms.cuh"

// Promises that no turn of the loop reads what another writes.
#ifdef __clang__
#define MG_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define MG_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace mgreduce {

constexpr int line_bytes = 64, least_width = 16, most_width = 64;

// `step` is a power of two.
MG_INLINE i64 round_up(i64 count, i64 step) { return (count + step - 1) & -step; }

// Runs `body` for `Width` lanes. GCC then picks no wider vectors. Clang would pick narrower.
template <int Width, class Body>
MG_INLINE void side_by_side(i64 first, Body&& body) {
  MG_INDEPENDENT
#ifdef __clang__
#pragma clang loop vectorize_width(Width)
#endif
#pragma GCC unroll 1
  for (i64 lane = 0; lane < Width; ++lane) [[clang::always_inline]] body(first + lane);
}

// Runs `body` for each lane, and for further ones up to a whole vector.
template <class Body>
MG_INLINE void each_lane(i64 lanes, Body&& body) {
  for (i64 first = 0; first < lanes; first += least_width) side_by_side<least_width>(first, body);
}

// A state for each lane, as rows that each hold the same word of all of them. The excess of the
// pitch takes padded lanes, and staggers the rows among the cache's sets.
template <class State, int Capacity, int Pitch = Capacity + most_width + 8>
struct LaneStates {
  static constexpr int words = sizeof(State) / 8, pitch = Pitch;

  struct alignas(line_bytes) Storage {
    u64 items[words * pitch];
  };

  u64* items;

  // Word by word: GCC would move a whole state as one wide integer, which no vector holds.
  MG_INLINE State at(i64 lane) const {
    State state;
#pragma GCC unroll 64
    for (int w = 0; w < words; ++w) reinterpret_cast<u64*>(&state)[w] = items[w * pitch + lane];
    return state;
  }

  MG_INLINE void set(i64 lane, const State& state) const {
    const u64* source = reinterpret_cast<const u64*>(&state);
#pragma GCC unroll 64
    for (int w = 0; w < words; ++w) items[w * pitch + lane] = source[w];
  }

  // With a mask, since a branch would put the computing of `state` under it too.
  MG_INLINE void set_if(bool condition, i64 lane, const State& state) const {
    const u64 *source = reinterpret_cast<const u64*>(&state), mask = -u64(condition);
#pragma GCC unroll 64
    for (int w = 0; w < words; ++w) {
      items[w * pitch + lane] = source[w] & mask | items[w * pitch + lane] & ~mask;
    }
  }

  MG_INLINE void clear(i64 lanes) const {
    for (int w = 0; w < words; ++w) memset(items + w * pitch, 0, lanes * 8);
  }
};

}  // namespace mgreduce
