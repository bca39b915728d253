// A team is the threads of a block that share outputs. Its lanes split the reduced axes between
// them, and `merge_lanes` leaves the merged states in lane 0.
#pragma once

#include "intrinsics.cuh"
#include "terms.cuh"

namespace mgreduce {

constexpr u32 all_lanes = 0xffffffff;
constexpr int most_threads = 256;  // of a block, as in config.py

MG_INLINE int thread_in_block() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

MG_INLINE int threads_in_block() { return blockDim.x * blockDim.y * blockDim.z; }

// What the lane `distance` away in the warp holds. The whole warp must ask.
template <class T>
MG_INLINE T exchanged(const T& value, int distance) {
  auto words = bit_cast<Array<u32, sizeof(T) / 4>>(value);
#pragma unroll
  for (u32& word : words.items) word = __shfl_xor_sync(all_lanes, word, distance);
  return bit_cast<T>(words);
}

// Lanes are neighbouring threads, a power of two of them: from part of a warp to a whole block.
struct RowTeam {
  static constexpr int warp = 32;

  static MG_INLINE int lane() { return threadIdx.x; }
  static MG_INLINE int lanes() { return blockDim.x; }
  static MG_INLINE int team() { return threadIdx.y; }
  static MG_INLINE int teams() { return blockDim.y; }

  template <int Count, class StateType>
  static MG_INLINE void merge_lanes(StateType* states) {
    shuffle_merge<Count>(states, lesser(lanes(), int(warp)));
    if (lanes() <= warp) return;

    const int warps = lanes() / warp;
    auto* slots = reinterpret_cast<StateType*>(shared_words()) + team() * warps * Count;
    if (lane() % warp == 0) {
#pragma unroll
      for (int s = 0; s < Count; ++s) slots[lane() / warp * Count + s] = states[s];
    }
    __syncthreads();
    if (lane() < warp) {
#pragma unroll
      for (int s = 0; s < Count; ++s) {
        states[s] = lane() < warps ? slots[lane() * Count + s] : StateType{};
      }
      shuffle_merge<Count>(states, warps);
    }
  }

  template <int Count, class StateType>
  static MG_INLINE void shuffle_merge(StateType* states, int width) {
#pragma unroll 1
    for (int distance = width / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (int s = 0; s < Count; ++s) merge(states[s], exchanged(states[s], distance));
    }
  }
};

// Neighbouring threads take neighbouring outputs, and lanes lie blockDim.x threads apart.
struct ColumnTeam {
  static MG_INLINE int lane() { return threadIdx.y; }
  static MG_INLINE int lanes() { return blockDim.y; }
  static MG_INLINE int team() { return threadIdx.z * blockDim.x + threadIdx.x; }
  static MG_INLINE int teams() { return blockDim.z * blockDim.x; }

  // In each round the upper lanes hand their states to the lower ones.
  template <int Count, class StateType>
  static MG_INLINE void merge_lanes(StateType* states) {
    constexpr int words = sizeof(StateType) / 8, slots = most_threads / 2;
#pragma unroll 1
    for (int active = lanes(); active > 1; active = (active + 1) / 2) {
      const int receivers = (active + 1) / 2;
      if (lane() >= receivers && lane() < active) {
        u64* slot = shared_words() + (lane() - receivers) * teams() + team();
#pragma unroll
        for (int s = 0; s < Count; ++s) {
          const auto state = bit_cast<Array<u64, words>>(states[s]);
#pragma unroll
          for (int w = 0; w < words; ++w) slot[(s * words + w) * slots] = state[w];
        }
      }
      __syncthreads();
      if (lane() + receivers < active) {
        const u64* slot = shared_words() + lane() * teams() + team();
#pragma unroll
        for (int s = 0; s < Count; ++s) {
          Array<u64, words> state;
#pragma unroll
          for (int w = 0; w < words; ++w) state[w] = slot[(s * words + w) * slots];
          merge(states[s], bit_cast<StateType>(state));
        }
      }
      if (receivers > 1) __syncthreads();
    }
  }
};

}  // namespace mgreduce
