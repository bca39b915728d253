// The kernel for labels that vary everywhere. It walks memory as reduce.cuh does. A thread adds up
// each run of equal labels in its registers, and then hands that state to the block's tally.
#pragma once

#include "bins.cuh"
#include "sink.cuh"
#include "tallies.cuh"
#include "teams.cuh"
#include "walk.cuh"

namespace mgreduce {

// One element of a patch, as a batch of its own.
template <class Nodes>
struct OneOf {
  static constexpr int size = 1;
  template <int N>
  using Value = typename Nodes::template Value<N>;

  struct {
    const Nodes& all;
    int i;

    MG_INLINE bool present(int) const { return true; }
    MG_INLINE i64 index(int) const { return all.elements.index(i); }
    MG_INLINE bool ascending() const { return true; }
  } elements;

  template <int N>
  MG_INLINE Value<N> node(int) const {
    return elements.all.template node<N>(elements.i);
  }
};

// Stands between a walk and a fold. `Label` is the node that decides an element's group.
template <class FoldType, int Label, class Finder, class Tally, class SinkType>
struct Labelled {
  using Group = typename Tally::Group;
  using Accumulators = typename FoldType::StateType;

  struct StateType {
    const SinkType& sink;
    i64 offset;  // of the thread's outputs
    Group group;
    Accumulators run;
  };

  FoldType fold;
  Finder finder;
  i64 stray_group;  // for elements that belong to none, or -1
  Tally tally;

  template <class Elements>
  MG_INLINE void add(StateType& state, const Elements& elements) const {
    const auto nodes = fold.evaluate(elements);
    Group groups[Elements::size];
    finder.find(groups, Group(stray_group), tally.end(),
                [&](int i) { return nodes.template node<Label>(i); });
    if constexpr (Tally::is_quick) {
#pragma unroll
      for (int i = 0; i < Elements::size; ++i) {
        Accumulators one{};
        fold.add_nodes(one, OneOf<decltype(nodes)>{{nodes, i}});
        if (elements.present(i) & (groups[i] >= 0)) tally.add(state.sink, 0, groups[i], one);
      }
      return;
    }
    bool alike = true;
#pragma unroll
    for (int i = 0; i < Elements::size; ++i) {
      alike &= (groups[i] == groups[0]) | !elements.present(i);
    }
    if (true_across_warp(alike)) {
      if (elements.present(0)) turn_to(state, groups[0]);
      fold.add_nodes(state.run, nodes);
      return;
    }
    static_for<Elements::size>([&](auto element) {
      constexpr int i = decltype(element)::value;
      if (!elements.present(i)) return;
      turn_to(state, groups[i]);
      fold.add_nodes(state.run, OneOf<decltype(nodes)>{{nodes, i}});
    });
  }

  MG_INLINE void turn_to(StateType& state, Group group) const {
    if (group == state.group) return;
    hand_in(state);
    state.group = group;
    state.run = {};
  }

  MG_INLINE void hand_in(const StateType& state) const {
    if (state.group < 0) return;
    if constexpr (needs_lock<Accumulators>) {
      hand_in_by_call(state.sink, state.offset, state.group, state.run);
    } else {
      tally.add(state.sink, state.offset, state.group, state.run);
    }
  }

  // A copy for each element of a patch would take seconds to compile.
  __device__ __noinline__ void hand_in_by_call(const SinkType& sink, i64 offset, Group group,
                                               Accumulators run) const {
    tally.add(sink, offset, group, run);
  }
};

template <class FoldType, int Label, class Finder, class Tally, class SinkType>
constexpr bool is_bulky<Labelled<FoldType, Label, Finder, Tally, SinkType>> =
    sizeof(typename FoldType::StateType) > 24;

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
    if (has_outputs) {
      typename WalkType::StateType state{sink, offset, -1, {}};
      // A block keeps to one stretch of memory, where it meets few groups.
      table.visit_range(place, Team::lanes(), [&](const auto& chunk, i64 begin, i64 end, int step) {
        WalkType::add_chunk(labelled, &state, chunk, kept_patch, begin + Team::lane(), end, step,
                            int(pitch_bits));
      });
      labelled.hand_in(state);
    }
    __syncthreads();
    tally.deliver(sink, offset, has_outputs);
  }
};

}  // namespace mgreduce
