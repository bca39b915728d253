// The scan: each lane walks a line with a state of its own, so that a loop over lanes becomes vector
// instructions. It works for any accumulator. lines.py fills in `LaneScan` and `WalkType` as 64-bit
// words, in the order of their members.
#pragma once

#include "tiles.h"
#include "walk.h"
#include "weights.h"

namespace mgreduce {

// Stands in for a count of all of a window's elements. That follows from where the window lies, and
// so needs no accumulator.
struct WindowSize {
  i64 count;
  MG_INLINE i64 value() const { return count; }
};

template <class... Accumulators>
MG_INLINE auto with_size(const State<Accumulators...>& state, i64 count) {
  State<Accumulators..., WindowSize> sized;
  static_for<sizeof...(Accumulators)>([&](auto term) {
    get<decltype(term)::value>(sized) = get<decltype(term)::value>(state);
  });
  get<sizeof...(Accumulators)>(sized) = {count};
  return sized;
}

// One element of each operand, as a batch for an accumulator.
template <class... Values>
struct LoneValues {
  static constexpr int size = 1;

  Tuple<Values...> values;
  i64 position;

  template <int K>
  MG_INLINE auto operand(int) const {
    return get<K>(values);
  }
  MG_INLINE bool present(int) const { return true; }
  MG_INLINE i64 index(int) const { return position; }
  MG_INLINE bool ascending() const { return true; }
};

template <class Element, class FoldType, bool Rolls, bool Carries, class... Outputs>
struct LaneScan;

template <class... Values, class FoldType, bool Rolls, bool Carries, class... Outputs>
struct LaneScan<LoneValues<Values...>, FoldType, Rolls, Carries, Outputs...> {
  using State = typename FoldType::StateType;
  using States = LaneStates<State, side, side>;
  using Row = typename States::Storage;
  using Tiles = Tuple<SquareTile<Values>...>;
  using Results = Tuple<SquareTile<typename Outputs::Result>...>;
  // The streams are the operands, the results and the carry. All count bytes.
  static constexpr int operands = sizeof...(Values), carry = operands + sizeof...(Outputs);
  using Point = Position<carry + 1>;

  struct WalkType {
    Point origin, stride;  // of a line's elements and results. Without a carry, its origin is 0
    i64 count;
    Loop<carry + 1> loops[most_axes];  // over the lines
  };

  // The lanes of one vector: as many lines, or as many segments of one line.
  struct Bundle {
    Row states;
    Row lost;  // the rounding errors of a total weight, which weights.h adds back
    LineStarts starts[carry + 1];
    Bounds read, written;
    Row* suffixes;
  };

  // Bundles that take their steps together, so that wide rows are read in order.
  struct Band {
    static constexpr int capacity = sizeof(Bundle) > 2048 ? 16 : 64;

    Bundle bundles[capacity];
    i64 count;
    Point stride;
  };

  i64 extent, first_index;
  i64 start, length;  // where in a line the first result's values start, and how many results follow
  i64 segment;        // a lane's steps. If that is less than `length`, a bundle shares one line
  i64 window, span;   // a span is a whole number of windows
  i64 most_bundles;   // in a band
  Row* suffixes;      // room for a span of each of them
  i64 swapped[operands];
  Tuple<Outputs...> outputs;
  FoldType fold;

  MG_INLINE void run(const WalkType& walk) const {
    Band band;
    band.stride = walk.stride;
    const i64 room = lesser(most_bundles, i64(Band::capacity));
    Odometer<carry + 1> line(walk.loops, walk.count, walk.origin);
    for (bool more = true; more;) {
      for (band.count = 0; more && band.count < room; ++band.count) {
        more = take_lines(band.bundles[band.count], line, walk.stride);
        band.bundles[band.count].suffixes = suffixes + band.count * span;
      }
      if constexpr (Rolls) {
        for (i64 first = 0; first < segment; first += span) roll(band, first);
      } else {
        accumulate(band, walk.origin.at[carry] != 0);
      }
    }
  }

  MG_INLINE void accumulate(Band& band, bool has_carry) const {
    if (segment < length) {
      each_tile(band, 0, segment, 1, [&](Bundle& bundle, const Tiles& tiles, i64 done, int rows) {
        for (int row = 0; row < rows; ++row) add(bundle, tiles, row, done + row, [](i64, auto&) {});
      });
    }
    for (int b = 0; (has_carry || segment < length) && b < band.count; ++b) {
      start_from_carries(band.bundles[b], has_carry);
    }
    each_tile(band, 0, segment, 1, [&](Bundle& bundle, const Tiles& tiles, i64 done, int rows) {
      Results results;
      const auto formulas = outputs;
      for (int row = 0; row < rows; ++row) {
        add(bundle, tiles, row, done + row,
            [&](i64 lane, const State& state) { finish(formulas, results, row, lane, state); });
      }
      store(results, bundle, band.stride, done, rows);
    });
  }

  // Writes a span of results. Cut into blocks as long as itself, a window is a suffix of one block
  // and a prefix of the next. `left` counts the rows until a block ends.
  MG_INLINE void roll(Band& band, i64 first) const {
    const i64 size = window, steps = lesser(span, segment - first);
    const i64 whole = (steps + size - 1) / size * size;
    each_tile(band, first, whole, -1, [&](Bundle& bundle, const Tiles& tiles, i64 done, int rows) {
      Row* const kept = bundle.suffixes + done;
      for (i64 row = rows - 1, left = (done + rows) % size; row >= 0; --row, --left) {
        if (left == 0) clear(bundle), left = size;
        add(bundle, tiles, row, first + done + row,
            [&](i64 lane, const State& state) { States{kept[row].items}.set(lane, state); });
      }
    });
    const i64 last = first + size - 1;
    each_tile(band, last, steps, 1, [&](Bundle& bundle, const Tiles& tiles, i64 done, int rows) {
      Results results;
      const auto formulas = outputs;
      Row* const kept = bundle.suffixes + done;
      for (i64 row = 0, left = (whole - done) % size; row < rows; ++row, --left) {
        const i64 begin = first + done + row, end = begin + size;
        const bool is_a_block = left == 0;  // then the suffix is all of the window
        if (is_a_block) clear(bundle), left = size;
        add(bundle, tiles, row, is_a_block ? no_step : end - 1, [&](i64 lane, const State& prefix) {
          State state = States{kept[row].items}.at(lane);
          merge(state, prefix);
          const Bounds& read = bundle.read;
          const i64 count = lesser(end, read.high[lane]) - greater(begin, read.low[lane]);
          finish(formulas, results, row, lane, with_size(state, count));
        });
      }
      store(results, bundle, band.stride, first + done, rows);
    });
  }

  // Loads some steps, a tile at a time, forwards or backwards. For each it calls
  // visit(bundle, tiles, done, rows), where `done` counts the steps from `first` to the tile.
  template <class Visit>
  MG_INLINE void each_tile(Band& band, i64 first, i64 steps, int direction, Visit&& visit) const {
    const i64 last = (steps - 1) / side * side;
    for (i64 done = direction > 0 ? 0 : last; 0 <= done && done <= last; done += direction * side) {
      const int rows = lesser(steps - done, i64(side));
      for (Bundle* bundle = band.bundles; bundle < band.bundles + band.count; ++bundle) {
        Tiles tiles;
        static_for<operands>([&](auto operand) {
          constexpr int k = decltype(operand)::value;
          get<k>(tiles).template move<true>(bundle->starts[k], band.stride.at[k], bundle->read,
                                            first + done, rows, direction);
          if (swapped[k]) get<k>(tiles).swap_bytes();
        });
        visit(*bundle, tiles, done, rows);
      }
    }
  }

  static constexpr i64 no_step = i64(1) << 62;

  // Adds a row of the tiles to the lanes whose lines have that step, and passes every state on.
  // Only a window near an end of its line checks for that, which saves an eighth of the time. A
  // cumulative scan never does, since nothing reads a state that has gone beyond its line's end.
  template <class Then>
  MG_INLINE void add(Bundle& bundle, const Tiles& tiles, i64 row, i64 step, Then&& then) const {
    if (!Rolls || (bundle.read.common_low <= step && step < bundle.read.common_high)) {
      add_row<true>(bundle, tiles, row, step, then);
    } else if constexpr (Rolls) {
      add_row<false>(bundle, tiles, row, step, then);
    }
  }

  template <bool AllPresent, class Then>
  MG_INLINE void add_row(Bundle& bundle, const Tiles& tiles, i64 row, i64 step, Then&& then) const {
    const States states{bundle.states.items}, lost{bundle.lost.items};
    const FoldType local_fold = fold;
    const i64 index = first_index + step;
    side_by_side<side>(0, [&](i64 lane) {
      const i64 low = bundle.read.low[lane], high = bundle.read.high[lane];
      const bool is_present = AllPresent | ((low <= step) & (step < high));
      LoneValues<Values...> element{.position = index - low};
      static_for<operands>([&](auto operand) {
        constexpr int k = decltype(operand)::value;
        get<k>(element.values) = get<k>(tiles).read(row, lane);
      });
      State state = states.at(lane);
      if constexpr (Carries) {
        State carried = lost.at(lane);
        add_carrying(local_fold, state, carried, element);
        lost.set_if(is_present, lane, carried);
      } else {
        local_fold.add(state, element);
      }
      states.set_if(is_present, lane, state);
      const State held = states.at(lane);
      then(lane, held);
    });
  }

  template <class Finished>
  static MG_INLINE void finish(const Tuple<Outputs...>& formulas, Results& results, i64 row,
                               i64 lane, const Finished& state) {
    static_for<sizeof...(Outputs)>([&](auto output) {
      constexpr int k = decltype(output)::value;
      get<k>(results).write(row, lane, get<k>(formulas).finalize(state));
    });
  }

  // Whatever lands beyond `rows` is overwritten by the steps that follow.
  static MG_INLINE void store(Results& results, const Bundle& bundle, const Point& stride, i64 first,
                              int rows) {
    static_for<sizeof...(Outputs)>([&](auto output) {
      constexpr int k = decltype(output)::value, s = operands + k;
      get<k>(results).template move<false>(bundle.starts[s], stride.at[s], bundle.written, first,
                                           rows, 1);
    });
  }

  // Gives false if no line is left. Spare lanes repeat the last one, and write what it writes.
  MG_INLINE bool take_lines(Bundle& bundle, Odometer<carry + 1>& line, const Point& stride) const {
    const bool is_shared = segment < length;
    bool more = true;
    Point at = line.position;
    for (int lane = 0; lane < side; ++lane) {
      const i64 skipped = is_shared ? lane * segment : 0;
      if (more && (lane == 0 || !is_shared)) at = line.position, more = line.advance();
      for (int s = 0; s <= carry; ++s) {
        const i64 steps = skipped + (s < operands ? start : 0);
        bundle.starts[s].at[lane] = at.at[s] + steps * stride.at[s];
      }
      bundle.read.low[lane] = -(start + skipped);
      bundle.read.high[lane] = extent - (start + skipped);
      bundle.written.low[lane] = 0;
      bundle.written.high[lane] = lesser(segment, length - skipped);
    }
    constexpr i64 sizes[] = {sizeof(Values)..., sizeof(typename Outputs::Result)...};
    for (int s = 0; s < carry; ++s) {
      const i64* starts = bundle.starts[s].at;
      i64 gaps = is_shared;
      for (int lane = 0; lane < side; ++lane) gaps |= starts[lane] - starts[0] - lane * sizes[s];
      bundle.starts[s].are_adjacent = !gaps;
    }
    bundle.read.find_common();
    bundle.written.find_common();
    clear(bundle);
    return more;
  }

  // Gives each lane the state of all that comes before it. Segments hold their own totals by now.
  MG_INLINE void start_from_carries(Bundle& bundle, bool has_carry) const {
    const States states{bundle.states.items};
    State before{};
    for (int lane = 0; lane < side; ++lane) {
      const State total = states.at(lane);
      if (has_carry && (lane == 0 || segment == length)) {
        before = *reinterpret_cast<const State*>(bundle.starts[carry].at[lane]);
      }
      states.set(lane, before);
      merge(before, total);
    }
    bundle.lost = {};
  }

  static MG_INLINE void clear(Bundle& bundle) {
    each_lane(side, [&](i64 lane) {
      States{bundle.states.items}.set(lane, {});
      if constexpr (Carries) States{bundle.lost.items}.set(lane, {});
    });
  }
};

}  // namespace mgreduce
