// The kernel for labels that vary everywhere. It walks memory as reduce.cuh does. A thread adds up
// each run of equal labels in its registers, and then hands that state to the block's tally. Where
// labels are scattered, a tally with lists takes the elements themselves.
#pragma once

#include "digits.cuh"
#include "lists.cuh"
#include "sink.cuh"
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

template <int Size, class Condition>
MG_INLINE u32 bits_where(Condition&& condition) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < Size; ++i) bits |= condition(i) << i;
  return bits;
}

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
    int listed;  // how many patches, since the block last added its lists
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
        Accumulators one{};
        fold.add_nodes(one, SomeOf<decltype(nodes), 1>{{nodes, i, 1}});
        tally.add(state.sink, state.offset, elements.present(i) ? groups[i] : -1, one);
      }
    } else {
      const u32 lanes = active_lanes();
      int changes = 0;
#pragma unroll
      for (int i = 1; i < size; ++i) changes += groups[i] != groups[i - 1];
      u32 left = bits_where<size>([&](int i) { return elements.present(i); });
      if constexpr (Tally::has_lists) {
        if (true_for_any(lanes, changes > 2)) {
          if (state.listed < tally.patches) left = list_rare(state, elements, groups, left);
          if (!true_for_any(lanes, left)) return;
        }
      } else if constexpr (is_light) {
        if (true_for_any(lanes, changes > 2)) return add_each(state, nodes, groups, lanes);
      }
      add_by_group(state, nodes, groups, left, changes, lanes);
    }
  }

  // Lists the elements in `left` that have rare labels, and returns the others, to be added as runs.
  // One thread would take long over a frequent label's list, unless many copies share it out.
  template <class Elements, int Size>
  MG_INLINE u32 list_rare(StateType& state, const Elements& elements, const Group (&groups)[Size],
                          u32 left) const {
    left &= bits_where<Size>([&](int i) { return groups[i] >= 0; });
    u32 frequent = 0;
    if (tally.copies < 32) {
      const u32 alike = bits_where<Size>([&](int i) { return groups[i] == groups[Size / 2]; });
      const Group run = state.run.group, common = state.common.group;
      frequent = bits_where<Size>([&](int i) { return groups[i] == run || groups[i] == common; });
      if (__popc(alike) >= lesser(Size, tally.copies < 8 ? 4 : 6)) frequent |= alike;
    }
    tally.list(elements, groups, left & ~frequent, state.listed++);
    return left & frequent;
  }

  template <class Nodes, int Size>
  MG_INLINE void add_each(StateType& state, const Nodes& nodes, const Group (&groups)[Size],
                          u32 lanes) const {
    static_for<Size>([&](auto element) {
      constexpr int i = decltype(element)::value;
      const bool present = nodes.elements.present(i);
      turn_to(state, present ? groups[i] : state.run.group, false, lanes);
      fold.add_nodes(state.run.states, SomeOf<Nodes, 1>{{nodes, i, present}});
    });
  }

  // Adds a patch one group at a time. A whole warp waits whenever one lane ends a run, so here all
  // lanes end their runs together.
  template <class Nodes, int Size>
  MG_INLINE void add_by_group(StateType& state, const Nodes& nodes, const Group (&groups)[Size],
                              u32 left, int changes, u32 lanes) const {
#pragma unroll 1
    do {
      // On a border the run's label goes first, so the thread ends one run a patch and not two.
      Group group = state.run.group;
      const auto is_member = [&](int i) { return groups[i] == group; };
      u32 members = left & bits_where<Size>(is_member);
      if (left && (!members || changes > 1)) {
#pragma unroll
        for (int i = Size - 1; i >= 0; --i) group = left >> i & 1 ? groups[i] : group;
        members = left & bits_where<Size>(is_member);
      }
      turn_to(state, group, changes <= 2, lanes);
      // Whole patches of one label need no masks, which are a third of the instructions.
      if (!is_light && !true_for_any(lanes, __popc(members) < Size)) {
        return fold.add_nodes(state.run.states, SomeOf<Nodes, Size>{{nodes, 0, ~0u}});
      }
      fold.add_nodes(state.run.states, SomeOf<Nodes, Size>{{nodes, 0, members}});
      left &= ~members;
    } while (true_for_any(lanes, left));
  }

  MG_INLINE void turn_to(StateType& state, Group group, bool is_blocky, u32 lanes) const {
    if (group != state.run.group) {
      end_run(state, is_blocky);
      state.run = {group};
    }
    // Lanes that have spun on a lock or a word would stay apart: up to 6 times slower on an H100.
    converge(lanes);
  }

  MG_INLINE void end_run(StateType& state, bool is_blocky) const {
    Run ended = state.run;
    if (ended.group < 0) return;
    if (ended.group == state.common.group) {
      merge(state.common.states, ended.states);
      // Among blocks of labels, a cell that comes back a few times mustn't keep a background out.
      state.credit = lesser(state.credit + (is_blocky ? 4 : 8), 32);
      return;
    }
    if (--state.credit < 0) {
      ended = state.common;
      state.common = state.run;
      state.credit = 2;
    }
    hand_in(state, ended);
  }

  // Every thread of the block must call this. Neighbouring threads that hold the same group merge
  // their states first, so that only one of them waits for the tally.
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
    // A block keeps to one stretch of memory, where it meets few groups.
    table.visit_range(place, Team::lanes(), [&](const auto& chunk, i64 begin, i64 end, int step) {
      const auto add_up_to = [&](i64 stop) {
        if (!has_outputs) return;
        WalkType::add_chunk(labelled, &state, chunk, kept_patch, begin + Team::lane(), stop, step,
                            int(pitch_bits));
      };
      if constexpr (decltype(labelled.tally)::has_lists) {
        // While no thread lists anything, the block synchronises less and less often.
#pragma unroll 1
        for (int patches = tally.patches; begin < end; state.listed = 0) {
          add_up_to(lesser(begin + patches * step, end));
          begin += patches * step;
          const bool has_listed = true_for_any_in_block(state.listed);
          if (has_listed) tally.add_lists(labelled.fold);
          patches = has_listed ? tally.patches : lesser(2 * patches, 32);
        }
      } else {
        add_up_to(end);
      }
    });
    labelled.finish(state, Team::team());
    __syncthreads();
    tally.deliver(sink, offset, has_outputs);
  }
};

}  // namespace mgreduce
