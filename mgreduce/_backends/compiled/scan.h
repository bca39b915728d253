// The scan: each lane walks a line with a state of its own, so that a loop over lanes becomes vector
// instructions. It knows no statistic. lines.py writes `LaneScan`, word for word.
#pragma once

#include "tiles.h"
#include "walk.h"
#include "weights.h"

namespace mgreduce {

// Stands in for a count of all of a window's elements, which follows from the window's place.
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
  // The streams are the operands, the results and the carry. All count bytes.
  static constexpr int operands = sizeof...(Values), carry = operands + sizeof...(Outputs);
  using Point = Position<carry + 1>;

  struct WalkType {
    Point origin, step;  // at a line's first element and first result. Without a carry, that is 0
    i64 count;
    Loop<carry + 1> loops[most_axes];  // over the lines
  };

  // The lanes of one vector: as many lines, or as many segments of one line.
  struct Bundle {
    Row states, lost;  // the second is the carry of weights.h
    LineStarts starts[carry + 1];
    Bounds read, written;
    Row* suffixes;
  };
  static constexpr int most_bundles = sizeof(Bundle) > 2048 ? 16 : 64;

  i64 extent, first_index;
  i64 start, length;  // where in a line the first result's values start, and how many results follow
  i64 segment;        // a lane's steps. If that is less than `length`, a bundle shares one line
  i64 window, span;   // a span is a whole number of windows
  i64 bundles;        // how many take their steps together, so that wide rows are read in order
  Row* suffixes;      // room for a span of each bundle
  i64 swapped[operands];
  Tuple<Outputs...> outputs;
  FoldType fold;

  MG_INLINE void run(const WalkType& walk) const {
    Bundle band[most_bundles];
    Odometer<carry + 1> line(walk.loops, walk.count, walk.origin);
    for (bool more = true; more;) {
      int count = 0;
      for (; more && count < lesser(bundles, i64(most_bundles)); ++count) {
        more = take_lines(band[count], line, walk.step);
        band[count].suffixes = suffixes + count * span;
      }
      const auto each_tile = [&](i64 first, i64 steps, int direction, auto&& visit) {
        const i64 tiles = (steps + side - 1) / side;
        for (i64 turn = 0; turn < tiles; ++turn) {
          const i64 done = (direction > 0 ? turn : tiles - 1 - turn) * side;
          for (int b = 0; b < count; ++b) {
            Tiles tiles;
            const int rows = lesser(steps - done, i64(side));
            load_tiles(tiles, band[b], walk.step, first + done, rows, direction);
            visit(band[b], tiles, done, rows);
          }
        }
      };
      if constexpr (Rolls) {
        roll(walk.step, each_tile);
      } else {
        if (segment < length) each_tile(0, segment, 1, [&](Bundle& bundle, auto& tiles, i64 done, int rows) {
          for (int row = 0; row < rows; ++row) add(bundle, tiles, row, done + row, [](i64, auto&) {});
        });
        for (int b = 0; b < count; ++b) start_from_carries(band[b], walk.origin.at[carry]);
        each_tile(0, segment, 1, [&](Bundle& bundle, auto& tiles, i64 done, int rows) {
          deliver(bundle, walk.step, done, rows, [&](int row, auto&& finish) {
            add(bundle, tiles, row, done + row, finish);
          });
        });
      }
    }
  }

  // Cut into blocks as long as itself, a window is a suffix of one block and a prefix of the next.
  template <class EachTile>
  MG_INLINE void roll(const Point& step, const EachTile& each_tile) const {
    for (i64 first = 0; first < segment; first += span) {
      const i64 steps = lesser(span, segment - first), blocks = (steps + window - 1) / window;
      each_tile(first, blocks * window, -1, [&](Bundle& bundle, auto& tiles, i64 done, int rows) {
        for (i64 row = rows - 1, left = (done + rows) % window; row >= 0; --row, --left) {
          if (left == 0) clear(bundle), left = window;
          const States kept{bundle.suffixes[done + row].items};
          add(bundle, tiles, row, first + done + row, [&](i64 lane, auto& state) { kept.set(lane, state); });
        }
      });
      each_tile(first + window - 1, steps, 1, [&](Bundle& bundle, auto& tiles, i64 done, int rows) {
        i64 left = (window - done % window) % window;
        deliver(bundle, step, first + done, rows, [&](int row, auto&& finish) {
          const i64 begin = first + done + row, end = begin + window;
          const bool is_a_block = left-- == 0;  // then the suffix is all of the window
          if (is_a_block) clear(bundle), left = window - 1;
          const States kept{bundle.suffixes[done + row].items};
          add(bundle, tiles, row, is_a_block ? no_step : end - 1, [&](i64 lane, const State& prefix) {
            State state = kept.at(lane);
            merge(state, prefix);
            const Bounds& read = bundle.read;
            finish(lane, with_size(state, lesser(end, read.high[lane]) - greater(begin, read.low[lane])));
          });
        });
      });
    }
  }

  static constexpr i64 no_step = i64(1) << 62;

  // Adds a row of the tiles to the lanes whose lines have that step, and passes every state on.
  template <class Then>
  MG_INLINE void add(Bundle& bundle, const Tiles& tiles, int row, i64 step, Then&& then) const {
    const States states{bundle.states.items}, lost{bundle.lost.items};
    const FoldType local_fold = fold;
    const i64 index = first_index + step;
    side_by_side<side>(0, [&](i64 lane) {
      LoneValues<Values...> element{.position = index - bundle.read.low[lane]};
      static_for<operands>([&](auto operand) {
        constexpr int k = decltype(operand)::value;
        get<k>(element.values) = get<k>(tiles).read(row, lane);
      });
      const bool is_present =
          !Rolls | (bundle.read.low[lane] <= step) & (step < bundle.read.high[lane]);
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

  // Writes the results for some steps. each_state(row, finish) calls finish(lane, state).
  template <class EachState>
  MG_INLINE void deliver(const Bundle& bundle, const Point& step, i64 first, int rows,
                         EachState&& each_state) const {
    Tuple<SquareTile<typename Outputs::Result>...> results;
    const auto formulas = outputs;
    for (int row = 0; row < rows; ++row) {
      each_state(row, [&](i64 lane, const auto& state) {
        static_for<sizeof...(Outputs)>([&](auto output) {
          constexpr int k = decltype(output)::value;
          get<k>(results).write(row, lane, get<k>(formulas).finalize(state));
        });
      });
    }
    // What lands beyond `rows` is overwritten by the steps that follow.
    static_for<sizeof...(Outputs)>([&](auto output) {
      constexpr int k = decltype(output)::value, s = operands + k;
      get<k>(results).template move<false>(bundle.starts[s], step.at[s], bundle.written, first, rows, 1);
    });
  }

  MG_INLINE void load_tiles(Tiles& tiles, const Bundle& bundle, const Point& step, i64 first,
                            int rows, int direction) const {
    static_for<operands>([&](auto operand) {
      constexpr int k = decltype(operand)::value;
      get<k>(tiles).template move<true>(bundle.starts[k], step.at[k], bundle.read, first, rows, direction);
      if (swapped[k]) get<k>(tiles).swap_bytes();
    });
  }

  // Gives false if no line is left. Spare lanes repeat the last one, and write what it writes.
  MG_INLINE bool take_lines(Bundle& bundle, Odometer<carry + 1>& line, const Point& step) const {
    const bool is_shared = segment < length;
    bool more = true;
    Point at = line.position;
    for (int lane = 0; lane < side; ++lane) {
      const i64 skipped = is_shared ? lane * segment : 0;
      if (more && (lane == 0 || !is_shared)) at = line.position, more = line.advance();
      for (int s = 0; s <= carry; ++s) {
        bundle.starts[s].at[lane] = at.at[s] + (skipped + (s < operands ? start : 0)) * step.at[s];
      }
      bundle.read.low[lane] = -(start + skipped);
      bundle.read.high[lane] = extent - (start + skipped);
      bundle.written.low[lane] = 0;
      bundle.written.high[lane] = lesser(segment, length - skipped);
    }
    constexpr i64 sizes[] = {sizeof(Values)..., sizeof(typename Outputs::Result)...};
    for (int s = 0; s < carry; ++s) {
      LineStarts& starts = bundle.starts[s];
      i64 gaps = is_shared;
      for (int lane = 0; lane < side; ++lane) gaps |= starts.at[lane] - starts.at[0] - lane * sizes[s];
      starts.are_adjacent = !gaps;
    }
    bundle.read.find_common();
    bundle.written.find_common();
    clear(bundle);
    return more;
  }

  // Gives each lane the state of all that comes before it. Segments hold their own totals by now.
  MG_INLINE void start_from_carries(Bundle& bundle, bool has_carry) const {
    if (!has_carry && segment == length) return;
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
