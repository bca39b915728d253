// The kernel for labels that vary everywhere. It walks memory as reduce.cuh does. A thread adds up
// each run of equal labels in its registers, and then hands that state to the block's tally.
#pragma once

#include "digits.cuh"
#include "sink.cuh"
#include "tallies.cuh"
#include "teams.cuh"
#include "walk.cuh"

namespace mgreduce {

// `Size` elements of a patch from `first` on, less those whose bit in `chosen` is clear.
template <class Nodes, int Size>
struct SomeOf {
  static constexpr int size = Size;
  template <int N>
  using Value = typename Nodes::template Value<N>;

  struct {
    const Nodes& all;
    int first;
    u32 chosen;

    MG_INLINE bool present(int i) const { return chosen >> i & 1; }
    MG_INLINE i64 index(int i) const { return all.elements.index(first + i); }
    MG_INLINE bool ascending() const { return Size == 1 || all.elements.ascending(); }
  } elements;

  template <int N>
  MG_INLINE Value<N> node(int i) const {
    return elements.all.template node<N>(elements.first + i);
  }
};

// Stands between a walk and a fold. `Label` has the nodes that decide an element's group.
template <class FoldType, class Label, class Finder, class Tally, class SinkType>
struct Labelled {
  using Group = typename Tally::Group;
  using Accumulators = typename FoldType::StateType;

  // Whether the end of a run takes little enough code to have a copy for each element.
  static constexpr bool is_light = sizeof(Accumulators) <= 24 && !needs_lock<Accumulators>;

  struct Run {
    Group group = -1;
    Accumulators states = {};
  };

  struct StateType {
    const SinkType& sink;
    i64 offset;  // of the thread's outputs
    typename Finder::Slice slice;
    Run run;
    // Holds a label that keeps coming back, such as a background. All threads would queue for it.
    Run common;
    int credit;  // how many runs of other labels it takes to oust that one
  };

  FoldType fold;
  Finder finder;
  i64 stray_group;  // for elements that belong to none, or -1
  Tally tally;

  template <class Elements>
  MG_INLINE void add(StateType& state, const Elements& elements) const {
    constexpr int size = Elements::size;
    const auto nodes = fold.evaluate(elements);
    Group groups[size];
    finder.find(groups, Group(stray_group), tally.end(), state.slice,
                [&](int i) { return Label::of(nodes, i); });
    if constexpr (Tally::is_quick) {
#pragma unroll
      for (int i = 0; i < size; ++i) {
        Run one{groups[i]};
        fold.add_nodes(one.states, SomeOf<decltype(nodes), 1>{{nodes, i, 1}});
        if (elements.present(i)) hand_in(state, one);
      }
    } else {
      const u32 lanes = active_lanes();
      if constexpr (is_light) {
        int changes = 0;
#pragma unroll
        for (int i = 1; i < size; ++i) changes += groups[i] != groups[i - 1];
        if (true_for_any(lanes, changes > 2)) return add_each(state, nodes, groups, lanes);
      }
      add_by_group(state, nodes, groups, lanes);
    }
  }

  template <class Nodes, int Size>
  MG_INLINE void add_each(StateType& state, const Nodes& nodes, const Group (&groups)[Size],
                          u32 lanes) const {
    static_for<Size>([&](auto element) {
      constexpr int i = decltype(element)::value;
      const bool present = nodes.elements.present(i);
      turn_to(state, present ? groups[i] : state.run.group, lanes);
      fold.add_nodes(state.run.states, SomeOf<Nodes, 1>{{nodes, i, present}});
    });
  }

  // A warp pays for a run's end whenever one of its lanes meets one. Here all meet them at once.
  template <class Nodes, int Size>
  MG_INLINE void add_by_group(StateType& state, const Nodes& nodes, const Group (&groups)[Size],
                              u32 lanes) const {
    u32 left = 0;
#pragma unroll
    for (int i = 0; i < Size; ++i) left |= nodes.elements.present(i) << i;
#pragma unroll 1
    do {
      Group group = state.run.group;
      u32 members = 0;
#pragma unroll
      for (int i = Size - 1; i >= 0; --i) group = left >> i & 1 ? groups[i] : group;
#pragma unroll
      for (int i = 0; i < Size; ++i) members |= (groups[i] == group) << i;
      turn_to(state, group, lanes);
      fold.add_nodes(state.run.states, SomeOf<Nodes, Size>{{nodes, 0, members & left}});
      left &= ~members;
    } while (true_for_any(lanes, left));
  }

  MG_INLINE void turn_to(StateType& state, Group group, u32 lanes) const {
    if (group != state.run.group) {
      end_run(state);
      state.run = {group};
    }
    // Lanes that have spun on a lock or a word would stay apart: up to 6 times slower on an H100.
    converge(lanes);
  }

  MG_INLINE void end_run(StateType& state) const {
    Run ended = state.run;
    if (ended.group < 0) return;
    if (ended.group == state.common.group) {
      merge(state.common.states, ended.states);
      state.credit = lesser(state.credit + 8, 32);
      return;
    }
    if (--state.credit < 0) {
      ended = state.common;
      state.common = state.run;
      state.credit = 2;
    }
    hand_in(state, ended);
  }

  // The whole block comes here. Neighbours merge what they have of one group, and only one of them
  // queues for it.
  MG_INLINE void finish(StateType& state, int team) const {
    if constexpr (!Tally::is_quick) {
      const bool is_whole_warp = (thread_in_block() | 31) < threads_in_block();
#pragma unroll 1
      for (int turn = 0; turn < 2; ++turn) {
        Run held = turn ? state.common : state.run;
#pragma unroll 1
        for (int distance = 1; is_whole_warp && distance < 32; distance *= 2) {
          const Accumulators theirs = exchanged(held.states, distance);
          const Group their_group = exchanged(held.group, distance);
          if ((exchanged(team, distance) != team) | (their_group != held.group)) continue;
          merge(held.states, theirs);
          if (thread_in_block() & distance) held.group = -1;
        }
        hand_in(state, held);
      }
    }
  }

  MG_INLINE void hand_in(const StateType& state, const Run& run) const {
    if (run.group >= 0) tally.add(state.sink, state.offset, run.group, run.states);
  }
};

template <class FoldType, class Label, class Finder, class Tally, class SinkType>
constexpr bool is_bulky<Labelled<FoldType, Label, Finder, Tally, SinkType>> =
    !Labelled<FoldType, Label, Finder, Tally, SinkType>::is_light;

template <class Team, class WalkType, template <class> class Table, class SinkType>
struct Scatter {
  static_assert(WalkType::PatchType::states == 1);

  SinkType sink;
  Table<typename WalkType::ChunkType> table;
  i64 pitch_bits;
  typename WalkType::Folding labelled;

  MG_INLINE void run() const {
    const auto& tally = labelled.tally;
    for (u64* word = shared_words() + thread_in_block(); word < tally.end();
         word += threads_in_block()) {
      *word = 0;
    }
    labelled.finder.prepare(tally.end(), thread_in_block(), threads_in_block());
    __syncthreads();

    const auto& place = table.place_of(blockIdx.x);
    const auto& first = table.first_of(place);
    const i64 kept_patch = (blockIdx.x - place.first_block) * Team::teams() + Team::team();
    const bool has_outputs = kept_patch < first.kept_patches;
    const i64 offset =
        WalkType::locate_outputs(first, kept_patch).start.at[WalkType::Position::output];
    typename WalkType::StateType state{sink, offset,
                                       labelled.finder.slice_at(has_outputs ? offset : 0)};
    if (has_outputs) {
      // A block keeps to one stretch of memory, where it meets few groups.
      table.visit_range(place, Team::lanes(), [&](const auto& chunk, i64 begin, i64 end, int step) {
        WalkType::add_chunk(labelled, &state, chunk, kept_patch, begin + Team::lane(), end, step,
                            int(pitch_bits));
      });
    }
    labelled.finish(state, Team::team());
    __syncthreads();
    tally.deliver(sink, offset, has_outputs);
  }
};

}  // namespace mgreduce
