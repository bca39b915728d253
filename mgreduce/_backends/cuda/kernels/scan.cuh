// Scans lines along one axis, with nothing but the accumulators' merge. A team of lanes walks a
// stretch of one line, and at each step every lane has `Depth` neighbouring elements of it.
// scan.py writes these structs, word for word.
#pragma once

#include "sink.cuh"
#include "teams.cuh"

namespace mgreduce {

// One element of each operand, as a batch for an accumulator.
template <class... Operands>
struct LoneElement {
  static constexpr int size = 1, operands = sizeof...(Operands);
  using Stored = Tuple<typename Operands::Stored...>;

  Stored stored;
  bool is_present;
  i64 number;

  // Returns what lies at `position`, or zeros if it isn't present, and moves that on by `Steps`.
  template <int Steps, bool Dense, class Position>
  static MG_INLINE Stored load(Position& position, const Position& step, bool is_present) {
    Stored found{};
    static_for<operands>([&](auto operand) {
      constexpr int k = decltype(operand)::value;
      using Source = Nth<k, Operands...>;
      if (is_present) get<k>(found) = read<typename Source::Stored, Source::alignment>(position.at[k]);
      position.at[k] += Steps * (Dense ? Source::size : step.at[k]);
    });
    return found;
  }

  template <int K>
  MG_INLINE auto operand(int) const {
    return Nth<K, Operands...>::decode(get<K>(stored));
  }
  MG_INLINE bool present(int) const { return is_present; }
  MG_INLINE i64 index(int) const { return number; }
  MG_INLINE bool ascending() const { return true; }
};

// A target gives `body` each output's address, and a function from a state and its number of
// elements to the output's value. This one keeps states as they are, for a later launch.
struct ToStates {
  i64 address;

  template <class Body>
  MG_INLINE void for_outputs(Body&& body) const {
    body(address, [](const auto& state, i64) { return state; });
  }
};

// The formulas see one more term than the state has: the number of elements, which follows from the
// position and so takes no register.
template <class... Outputs>
struct ToResults {
  Tuple<Outputs...> outputs;
  i64 addresses[sizeof...(Outputs)];

  struct Elements {
    i64 count;
    MG_INLINE i64 value() const { return count; }
  };

  template <class... Accumulators>
  static MG_INLINE auto counted(const State<Accumulators...>& state, i64 count) {
    State<Accumulators..., Elements> terms;
    static_for<sizeof...(Accumulators)>([&](auto term) {
      get<decltype(term)::value>(terms) = get<decltype(term)::value>(state);
    });
    get<sizeof...(Accumulators)>(terms) = {count};
    return terms;
  }

  template <class Body>
  MG_INLINE void for_outputs(Body&& body) const {
    static_for<sizeof...(Outputs)>([&](auto output) {
      constexpr int k = decltype(output)::value;
      body(addresses[k], [&](const auto& state, i64 count) {
        return get<k>(outputs).finalize(counted(state, count));
      });
    });
  }
};

enum class Gives {
  running,         // for each element, the state of all so far
  short_windows,   // for each element, the state of the window that ends there
  long_windows,    // the same, with a table
  stretch_totals,  // one state for each stretch
  lane_totals,     // one state for each `Depth` elements
};

// The windows that end in a block of `Block` elements all hold the element before it. Each is thus
// a suffix of what lies before the block, merged with a prefix of the block. The suffixes are made
// from the first `Reach` elements of the block's first window. In a long window, a table has the
// state of those that remain. In a `Dense` line, elements and outputs lie side by side.
template <class FoldType, class Element, class Target, Gives What, int Rank, int Lanes, int Depth,
          int Block, int Reach, bool Dense, int TeamWords>
struct Scan {
  using StateType = typename FoldType::StateType;
  // The streams after the operands. The first two count bytes, and the output elements.
  static constexpr int carry = Element::operands, table = carry + 1, output = carry + 2;
  using Position = Cursor<output + 1>;

  static constexpr int tile = Lanes * Depth;
  static constexpr bool is_short = What == Gives::short_windows;
  static constexpr bool has_windows = is_short || What == Gives::long_windows;
  // How many elements it loads at once beyond a tile. A short window's all come in one load.
  static constexpr int beyond = is_short ? Reach : Reach - Block;

  static constexpr int loads_for(int more) { return (tile + more + Lanes - 1) / Lanes; }

  Position origin;  // with 0 for a carry or a table that there isn't
  i64 first_index;
  Position step;  // along a line
  struct {
    i64 extent;
    Position stride;
  } kept[Rank];
  i64 lines, extent, window;
  i64 start, length;  // where in a line the first result's values end, and how many elements follow
  i64 stretch, stretches;
  FoldType fold;
  Target target;

  static MG_INLINE u32 lane() { return threadIdx.x % Lanes; }

  // A team with no line still takes part in its warp's shuffles, with nothing to read or write.
  struct Line {
    Position origin;
    i64 extent, length;
  };

  MG_INLINE void run() const {
    i64 number = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / Lanes, part = 0;
    const bool has_line = number < lines * stretches;
    if (Lanes == 1 && !has_line) return;
    if (stretches > 1) part = number / lines, number %= lines;
    Line line{origin, has_line ? extent : 0, has_line ? length : 0};
#pragma unroll
    for (int a = 0; a < Rank; ++a) {
      line.origin = line.origin.moved(kept[a].stride, a + 1 < Rank ? number % kept[a].extent : number);
      if (a + 1 < Rank) number /= kept[a].extent;
    }

    StateType total{};
    if (What == Gives::running && has_line) {
      total = stored<carry>(line, 0);
      merge(total, stored<table>(line, part));
    }
#pragma unroll 1
    for (i64 taken = 0; taken < stretch; taken += tile) {
      // CUDA 13.0 would otherwise keep a running address for each load, in twice the registers.
      const i64 first = unforeseen(part * stretch + taken);
      // Checking each element takes a third of the instructions, so most tiles go without.
      const bool is_inside = start + first >= (has_windows ? window - 1 : 0) &&
                             start + first + tile <= line.extent && first + tile <= length;
      if (Lanes == 1 ? is_inside : !true_for_any(all_lanes, !is_inside)) {
        take_tile<true>(line, first, total);
      } else {
        take_tile<false>(line, first, total);
      }
    }
    if constexpr (What == Gives::stretch_totals) {
      earlier_lanes(total);
      if (has_line && lane() == 0) deliver_total(line, part, total);
    }
  }

  // With `Inside`, all that the tile reads and writes is known to lie within the line.
  template <bool Inside>
  MG_INLINE void take_tile(const Line& line, i64 first, StateType& total) const {
    if constexpr (What == Gives::running) {
      deliver<Inside>(line, first, running<Inside>(line, first, total));
    } else if constexpr (has_windows) {
      deliver<Inside>(line, first, windows<Inside>(line, first));
    } else if constexpr (What == Gives::stretch_totals) {
      const auto loaded = load<Inside, 0>(line, start + first);
      const auto state_at = states_of<Inside, Lanes>(line, start + first + lane(), [&](int i) { return loaded[i]; });
#pragma unroll
      for (int i = 0; i < Depth; ++i) merge(total, state_at(i));
    } else {
      const auto state_at = neighbours<Inside, 0>(line, start + first);
      total = state_at(0);
#pragma unroll
      for (int i = 1; i < Depth; ++i) merge(total, state_at(i));
      const i64 place = first / Depth + lane();
      if (place * Depth < line.length) deliver_total(line, place, total);
    }
  }

  template <bool Inside>
  MG_INLINE Array<StateType, Depth> running(const Line& line, i64 first, StateType& total) const {
    const auto state_at = neighbours<Inside, 0>(line, start + first);
    Array<StateType, Depth> states;
    StateType sum = Lanes == 1 ? total : StateType{};
#pragma unroll
    for (int i = 0; i < Depth; ++i) {
      merge(sum, state_at(i));
      states[i] = sum;
    }
    if constexpr (Lanes == 1) {
      total = sum;
    } else {
      StateType before = earlier_lanes(sum);
      merge(before, total);
      merge(total, sum);
#pragma unroll
      for (int i = 0; i < Depth; ++i) merge(states[i], before);
    }
    return states;
  }

  template <bool Inside>
  MG_INLINE Array<StateType, Depth> windows(const Line& line, i64 first) const {
    const auto earlier = neighbours<Inside, beyond>(line, start + first - window + 1);
    const i64 place = first / Depth + lane();
    Array<StateType, Depth> states;
#pragma unroll
    for (int block = 0; block < Depth; block += Block) {
      StateType suffix{};
      if (!is_short && place * Depth < line.length) suffix = stored<table>(line, place);
      states[block + Block - 1] = suffix;
#pragma unroll
      for (int i = Reach - 1; i >= 0; --i) {
        merge(suffix, earlier(block + i));
        if (i < Block) states[block + i] = suffix;
      }
    }
    if constexpr (is_short) {
      add_prefixes(states, [&](int i) { return earlier(Reach + i); });
    } else {
      add_prefixes(states, neighbours<Inside, 0>(line, start + first));
    }
    return states;
  }

  template <class StateAt>
  static MG_INLINE void add_prefixes(Array<StateType, Depth>& states, const StateAt& state_at) {
    StateType prefix{};
#pragma unroll
    for (int i = 0; i < Depth; ++i) {
      if (i % Block == 0) {
        prefix = state_at(i);
      } else {
        merge(prefix, state_at(i));
      }
      merge(states[i], prefix);
    }
  }

  // Returns the merged states of the lanes before this one, and leaves those of all in `total`.
  static MG_INLINE StateType earlier_lanes(StateType& total) {
    StateType before{};
#pragma unroll
    for (int distance = 1; distance < Lanes; distance *= 2) {
      const StateType theirs = exchanged(total, distance);
      if (lane() & distance) merge(before, theirs);
      merge(total, theirs);
    }
    return before;
  }

  // Loads a tile and `More` elements, from `first` on. Neighbouring lanes load neighbours.
  template <bool Inside, int More>
  MG_INLINE auto load(const Line& line, i64 first) const {
    first += lane();
    const Places<Lanes> present(-first, line.extent - first);
    Position position = line.origin.moved(step, first);
    Array<typename Element::Stored, loads_for(More)> loaded;
#pragma unroll
    for (int i = 0; i < loads_for(More); ++i) {
      const bool is_wanted = Inside ? i * Lanes + lane() < tile + More : present.has(i);
      loaded[i] = Element::template load<Lanes, Dense>(position, step, is_wanted);
    }
    return loaded;
  }

  // Loads a tile and `More` elements. The function that it returns gives the state of each one from
  // this lane's first on, until the next call. Several lanes sort them out in shared memory.
  template <bool Inside, int More>
  MG_INLINE auto neighbours(const Line& line, i64 first) const {
    using Stored = typename Element::Stored;
    const auto loaded = load<Inside, More>(line, first);
    if constexpr (Lanes == 1) {
      return states_of<Inside, 1>(line, first, [loaded](int i) { return loaded[i]; });
    } else {
      await_warp();
#pragma unroll
      for (int i = 0; i < loads_for(More); ++i) as_in_memory<Stored>(i) = loaded[i];
      await_warp();
      return states_of<Inside, 1>(line, first + lane() * Depth, [](int i) { return as_in_lanes<Stored>(i); });
    }
  }

  // Turns a function that gives the elements at first, first + Apart, ... into one for their states.
  template <bool Inside, int Apart, class StoredAt>
  MG_INLINE auto states_of(const Line& line, i64 first, StoredAt stored_at) const {
    const Places<Apart> present(-first, line.extent - first);
    return [this, first, present, stored_at](int i) {
      StateType state{};
      fold.add(state, Element{stored_at(i), Inside || present.has(i), first_index + first + i * Apart});
      return state;
    };
  }

  template <bool Inside>
  MG_INLINE void deliver(const Line& line, i64 first, const Array<StateType, Depth>& states) const {
    // A window grows while its start lies before the line, and shrinks once its end lies beyond.
    const i64 end = start + first + lane() * Depth + 1;
    const i64 held = lesser(end, extent) - greater(end - window, i64(0));
    const int to_end = within(extent - end, Depth), to_start = within(window - end, Depth);
    const Places<Lanes> present(0, line.length - first - lane());
    target.for_outputs([&](i64 address, auto value_of) {
      using Value = decltype(value_of(states[0], 0));
      Array<Value, Depth> values;
#pragma unroll
      for (int i = 0; i < Depth; ++i) {
        const int gained = lesser(i, to_end) + lesser(i, to_start) - i;
        values[i] = value_of(states[i], Inside ? window : held + gained);
      }
      if constexpr (Lanes > 1) {
        await_warp();
#pragma unroll
        for (int i = 0; i < Depth; ++i) as_in_lanes<Value>(i) = values[i];
        await_warp();
#pragma unroll
        for (int i = 0; i < Depth; ++i) values[i] = as_in_memory<Value>(i);
      }
      constexpr i64 size = sizeof(Value);
      address += output_at(line, first + lane()) * size;
#pragma unroll
      for (int i = 0; i < Depth; ++i, address += Lanes * size * (Dense ? 1 : step.at[output])) {
        if (Inside || present.has(i)) write<(size < 8 ? size : 8), true>(address, values[i]);
      }
    });
  }

  MG_INLINE void deliver_total(const Line& line, i64 place, const StateType& total) const {
    write<8, true>(target.address + output_at(line, place) * i64(sizeof(total)), total);
  }

  MG_INLINE i64 output_at(const Line& line, i64 place) const {
    return line.origin.at[output] + place * step.at[output];
  }

  template <int Stream>
  MG_INLINE StateType stored(const Line& line, i64 place) const {
    if (!origin.at[Stream]) return {};
    return read<StateType, 8>(line.origin.at[Stream] + place * step.at[Stream]);
  }

  // A team's items in shared memory: the one that this lane loads or stores as its number i, and
  // the one that lies i after its first. A gap after each lane's keeps the lanes in different banks.
  template <class T>
  static MG_INLINE T& as_in_memory(int i) {
    return team_items<T>()[(lane() + lane() / Depth) + (i * Lanes + i * Lanes / Depth)];
  }

  template <class T>
  static MG_INLINE T& as_in_lanes(int i) {
    return team_items<T>()[lane() * (Depth + 1) + (i + i / Depth)];
  }

  template <class T>
  static MG_INLINE T* team_items() {
    static_assert(loads_for(beyond) * Lanes * (Depth + 1) / Depth * sizeof(T) <= 8 * TeamWords);
    return reinterpret_cast<T*>(shared_words() + threadIdx.x / Lanes * TeamWords);
  }

  static MG_INLINE int within(i64 number, int most) {
    return greater(lesser(number, i64(most)), i64(0));
  }

  // Which of the places 0, Apart, 2 Apart, ... lie in [begin, end). A mask of bits would be
  // shorter, but CUDA 13.0 can miscompile many tests of one word's bits, and then drops a value.
  template <int Apart>
  struct Places {
    int low, high;

    MG_INLINE Places(i64 begin, i64 end) : low(within(begin, 1 << 20)), high(within(end, 1 << 20)) {}
    MG_INLINE bool has(int i) const { return (low <= i * Apart) & (i * Apart < high); }
  };
};

}  // namespace mgreduce
