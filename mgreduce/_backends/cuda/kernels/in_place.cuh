// The kernel that merges a few values into each state of a partial, as a stream of frames needs.
// Its time goes into reading and writing those states, and not the values.
#pragma once

#include "reduce.cuh"

namespace mgreduce {

// Merges each lane's state into the one at its address, unless that is 0. The whole warp must call.
// A lane that moved its own state would use a quarter of every sector that it touches. So the
// states pass through shared memory, and neighbouring lanes move neighbouring words.
template <class StateType>
MG_INLINE void merge_as_a_warp(StateType state, i64 address) {
  constexpr int warp = RowTeam::warp, words = sizeof(StateType) / 8;
  const int lane = thread_in_block() % warp;
  u64* const addresses = shared_words() + (thread_in_block() - lane) * (1 + words);
  u64* const staged = addresses + warp;
  const auto for_each_word = [&](auto move) {
#pragma unroll
    for (int round = 0; round < words; ++round) {
      const u32 word = round * warp + lane;
      const u64 start = addresses[word / words];
      if (start) move(round, global_address<u64>(start) + word % words);
    }
  };

  addresses[lane] = address;
  await_warp();
  Array<u64, words> held{};
  for_each_word([&](int round, const u64* source) { held[round] = load_once(source); });
#pragma unroll
  for (int round = 0; round < words; ++round) staged[round * warp + lane] = held[round];
  await_warp();

#pragma unroll
  for (int w = 0; w < words; ++w) held[w] = staged[lane * words + w];
  merge(state, bit_cast<StateType>(held));
  held = bit_cast<Array<u64, words>>(state);
#pragma unroll
  for (int w = 0; w < words; ++w) staged[lane * words + w] = held[w];
  await_warp();

  for_each_word([&](int round, u64* target) { store(target, staged[round * warp + lane]); });
  await_warp();
}

// Takes the arguments of `Reduce`, for slices of one patch and tiles of one state.
template <class Team, class WalkType, template <class> class Table, class SinkType>
struct MergeInPlace : Reduce<Team, WalkType, Table, SinkType> {
  using Shape = typename WalkType::PatchType;
  using StateType = typename WalkType::StateType;

  static_assert(WalkType::Folding::adds_once && Shape::states_per_tile == 1);

  MG_INLINE void run() const {
    const auto& place = this->table.place_of(blockIdx.x);
    const auto& chunk = this->table.first_of(place);
    // A thread beyond the last output repeats its work, since the warp needs all its lanes.
    const i64 patch = (blockIdx.x - place.first_block) * Team::teams() + Team::team();
    auto outputs = WalkType::locate_outputs(chunk, lesser(patch, chunk.kept_patches - 1));
    outputs.start = this->table.based(outputs.start);
    StateType states[Shape::outs] = {};
    WalkType::add_only_patch(this->fold, states, chunk, outputs);
#pragma unroll
    for (int o = 0; o < Shape::outs; ++o) {
      const i64 element = outputs.start.moved(outputs.offsets[o], 1).at[WalkType::Position::output];
      const i64 address = this->sink.addresses[0] + element * i64(sizeof(StateType));
      const bool is_repeat = patch >= chunk.kept_patches || outputs.repeated[o];
      merge_as_a_warp(states[o], is_repeat ? 0 : address);
    }
  }
};

}  // namespace mgreduce
