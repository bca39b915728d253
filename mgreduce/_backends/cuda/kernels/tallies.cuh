// Where a block keeps its groups' states: first the states in shared memory, then their locks.
// cuda/scatter.py writes these structs.
#pragma once

#include "atomic.cuh"
#include "teams.cuh"

namespace mgreduce {

template <class StateType, int Locks = 1024>
struct SharedStates {
  i64 count;

  // An odd number of words apart, they spread over all banks.
  static constexpr int spacing = sizeof(StateType) / 8 | 1;

  MG_INLINE StateType* at(int slot) const {
    return reinterpret_cast<StateType*>(shared_words() + slot * spacing);
  }
  MG_INLINE u32* locks() const { return reinterpret_cast<u32*>(at(count)); }
  MG_INLINE u64* end() const { return reinterpret_cast<u64*>(locks() + Locks); }

  MG_INLINE void add(int slot, const StateType& state) const {
    merge_at<true>(at(slot), state, locks() + (slot & (Locks - 1)));
  }
};

// For few groups: a state for each group of each team, in as many copies as fit, so that lanes
// seldom meet at one.
template <class Team, class StateType, int Locks = 1024>
struct EveryGroup {
  using Group = int;
  // Counting takes one instruction, which is less than looking for runs does. It needs no lock, and
  // half a word: no block counts past 32 bits.
  static constexpr bool is_quick = same<StateType, State<Count>>, has_lists = false;

  SharedStates<StateType, Locks> states;
  i64 size, stride;  // of the groups in the output
  i64 copies;        // a power of two

  MG_INLINE u32* counts() const { return reinterpret_cast<u32*>(shared_words()); }
  MG_INLINE u64* end() const {
    return is_quick ? shared_words() + (states.count + most_threads + 1) / 2 : states.end();
  }

  MG_INLINE int slot(Group group, int copy) const {
    const int first = Team::team() * int(copies) + (copy & int(copies - 1));
    return group * (Team::teams() * int(copies)) + first;
  }

  template <class Sink>
  MG_INLINE void add(const Sink&, i64, Group group, const StateType& state) const {
    if constexpr (is_quick) {
      // Elements of no group go to a spare one after the last, which costs less than a branch.
      group = lesser(u32(group), u32(size));
      atomic_add(counts() + slot(group, Team::lane()), u32(get<0>(state).total));
    } else {
      states.add(slot(group, Team::lane()), state);
    }
  }

  template <class Sink>
  MG_INLINE void deliver(const Sink& sink, i64 offset, bool has_outputs) const {
#pragma unroll 1
    for (int group = Team::lane(); has_outputs && group < size; group += Team::lanes()) {
      StateType total{};
#pragma unroll 1
      for (int copy = group; copy < group + copies; ++copy) {
        if constexpr (is_quick) {
          get<0>(total).total += counts()[slot(group, copy)];
        } else {
          merge(total, *states.at(slot(group, copy)));
        }
      }
      const i64 place = offset + group * stride;
      if constexpr (is_quick) {
        // Splits add their counts to one partial.
        if (gridDim.y > 1) {
          auto* target = global_address<StateType>(sink.addresses[0]) + place;
          if (get<0>(total).total) merge_at<false>(target, total, nullptr);
          continue;
        }
      }
      sink.template deliver<1>(&total, place, 0, 0, blockIdx.y);
    }
  }
};

// For many groups: a hash table for those that the block meets first, which the common ones are
// among. Any other goes straight to the partial in global memory.
template <class Team, class StateType>
struct FirstGroups {
  using Group = i64;
  static constexpr bool is_quick = false, has_lists = false;
  static constexpr int probes = 2;

  SharedStates<StateType> states;  // a power of two of them
  i64 stride;
  i64 copies;  // of the partial, so that fewer blocks queue for one group's lock
  i64 shift;   // leaves as many of a hash's 32 bits as number the states
  u32* locks;
  i64 lock_mask;

  // An output's offset plus 1, or 0 for a free slot.
  MG_INLINE u64* keys() const { return states.end(); }
  MG_INLINE u64* end() const { return keys() + states.count; }

  template <class Sink>
  MG_INLINE void add(const Sink& sink, i64 offset, Group group, const StateType& state) const {
    const u64 key = offset + group * stride + 1;
    int slot = u32(key) * 0x9e3779b1u >> shift;
    u64 holder;
#pragma unroll 1
    for (int probe = 1;; ++probe, slot = (slot + 1) & int(states.count - 1)) {
      holder = load_fresh<true>(keys() + slot);
      if (holder == 0) holder = claim(keys() + slot, key);
      if ((holder == key) | (probe == probes)) break;
    }
    if (holder == key) {
      states.add(slot, state);
    } else {
      add_to_partial(sink, key - 1, state);
    }
  }

  template <class Sink>
  MG_INLINE void deliver(const Sink& sink, i64, bool) const {
#pragma unroll 1
    for (int slot = thread_in_block(); slot < states.count; slot += threads_in_block()) {
      if (const u64 key = keys()[slot]) add_to_partial(sink, key - 1, *states.at(slot));
    }
  }

  template <class Sink>
  MG_INLINE void add_to_partial(const Sink& sink, i64 offset, const StateType& state) const {
    offset += (blockIdx.y & int(copies - 1)) * sink.states_per_split;
    merge_at<false>(global_address<StateType>(sink.addresses[0]) + offset, state,
                    locks + (offset & lock_mask));
  }
};

}  // namespace mgreduce
