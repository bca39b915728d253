// The fold: each lane adds to a state of its own, so that a loop over lanes becomes vector
// instructions. It knows no statistic.
#pragma once

#include "lanes.h"
#include "sink.cuh"

namespace mgreduce {

// A row of the same word of every state, so that neighbouring lanes load and store as vectors.
template <class State, int Capacity>
struct LaneStates {
  static constexpr int words = sizeof(State) / 8;
  // The excess takes padded lanes, and staggers the rows among the cache's sets.
  static constexpr int pitch = Capacity + 72;

  struct alignas(vector_bytes) Storage {
    u64 items[words * pitch];
  };

  u64* items;

  // Word by word: GCC would move a whole state as one wide integer, which no vector holds.
  MG_INLINE State at(i64 lane) const {
    State state;
#pragma unroll
    for (int w = 0; w < words; ++w) reinterpret_cast<u64*>(&state)[w] = items[w * pitch + lane];
    return state;
  }

  MG_INLINE void set(i64 lane, const State& state) const {
#pragma unroll
    for (int w = 0; w < words; ++w) items[w * pitch + lane] = reinterpret_cast<const u64*>(&state)[w];
  }

  MG_INLINE void clear(i64 lanes) const {
    for (int w = 0; w < words; ++w) memset(items + w * pitch, 0, lanes * 8);
  }
};

template <class ReaderType, class FoldType, int Capacity, int Deep, int Shallow, class... Outputs>
struct LaneFold {
  static constexpr int streams = ReaderType::streams, width = ReaderType::width;
  using Position = Cursor<streams>;
  using State = typename FoldType::StateType;
  using States = LaneStates<State, Capacity>;
  using Tile = typename ReaderType::Tile;
  using Copies = typename ReaderType::template Copies<Deep>;

  const Plan<streams>* plan;
  Position origin;
  i64 addresses[sizeof...(Outputs)];  // of each result, or in the first, of the partial
  Writes writes;
  Tuple<Outputs...> outputs;
  FoldType fold;

  // A unit's outputs.
  struct Target {
    i64 start, columns;
  };

  MG_INLINE void run() const {
    typename States::Storage storage[2];
    const States states{storage[0].items}, spare{storage[1].items};
    Copies copies;
    // Units with few lanes are finished together, so that merges and formulas fill vectors.
    constexpr int most_units = 64;
    Target targets[most_units];
    const i64 lanes = plan->ways * plan->columns;
    const int units = plan->ways == 1 ? 1 : lesser(Capacity / lanes, i64(most_units));

    Odometer<streams> unit(plan->loops, plan->kept_count, origin);
    for (bool more = true; more;) {
      states.clear(round_up(units * lanes, width));
      int count = 0;
      for (; more && count < units; ++count, more = unit.advance()) {
        targets[count] = {unit.position.at[Position::output], plan->columns_at(unit)};
        add_unit(states, count * lanes, unit.position, targets[count].columns, copies);
      }
      deliver(merge_ways(states, spare, count), targets, count);
    }
  }

  MG_INLINE void add_unit(States states, i64 first_state, const Position& start, int columns,
                          Copies& copies) const {
    const i64 ways = plan->ways, extent = plan->depth.extent;
    const int lanes = ways * columns;
    Odometer<streams> outer(plan->loops + plan->kept_count, plan->reduced_count, start);
    do {
      for (i64 done = 0; done < extent;) {
        const bool is_whole = extent - done >= Deep * ways;
        const int depth = is_whole ? Deep : Shallow, taken = lesser(extent - done, depth * ways);
        const int rows = (taken + ways - 1) >> __builtin_ctz(ways);
        const Position at = outer.position.moved(plan->depth.stride, done);
        for (int first = 0; first < lanes; first += segment) {
          const Window window{rows, first, lesser(lanes - first, segment), lanes,
                              taken * columns - first};
          const Tile tile =
              ReaderType::template tile_at<Deep>(*plan, origin, at, window, depth, copies);
          if (is_whole) {
            add_tile<Deep, true>(states, first_state + first, tile, window.lanes);
          } else {
            add_tile<Shallow, false>(states, first_state + first, tile, window.lanes);
          }
        }
        done += taken;
      }
    } while (outer.advance());
  }

  template <int Depth, bool Whole>
  __attribute__((flatten)) MG_INLINE void add_tile(States states, i64 first, const Tile tile,
                                                   i64 lanes) const {
    const FoldType own = fold;
    const i64 padded = round_up(lanes, width);
    MG_EACH_LANE
    for (i64 lane = 0; lane < padded; ++lane) {
      State state = states.at(first + lane);
      own.add(state, typename ReaderType::template Elements<Depth, Whole>(tile, lane));
      states.set(first + lane, state);
    }
  }

  // Leaves one state for each column of each unit.
  MG_INLINE States merge_ways(States from, States to, i64 units) const {
    const i64 ways = plan->ways, columns = plan->columns;
    const auto turn = [&] {
      const States before = from;
      from = to;
      to = before;
    };
    if (ways > 1 && columns > 1) {
      for (i64 unit = 0, lane = 0; unit < units; ++unit) {
        for (i64 way = 0; way < ways; ++way) {
          for (i64 column = 0; column < columns; ++column) {
            to.set((unit * columns + column) * ways + way, from.at(lane++));
          }
        }
      }
      turn();
    }
    for (i64 left = ways / 2; left > 0; left /= 2, turn()) {
      const i64 padded = round_up(units * columns * left, 16);
      MG_EACH_LANE
      for (i64 lane = 0; lane < padded; ++lane) {
        State state = from.at(2 * lane);
        merge(state, from.at(2 * lane + 1));
        to.set(lane, state);
      }
    }
    return from;
  }

  MG_INLINE void deliver(States states, const Target* targets, int units) const {
    if (writes == Writes::merged_partial) {
      auto* partial = reinterpret_cast<State*>(addresses[0]);
      each_output(targets, units, [&](i64 lane, i64 at) { merge(partial[at], states.at(lane)); });
      return;
    }
    const i64 padded = round_up(units * plan->columns, 64);
    static_for<sizeof...(Outputs)>([&](auto number) {
      constexpr int k = decltype(number)::value;
      using Result = typename Nth<k, Outputs...>::Result;
      const auto output = get<k>(outputs);
      Result finished[Capacity], *results = reinterpret_cast<Result*>(addresses[k]);
      MG_EACH_LANE
      for (i64 lane = 0; lane < padded; ++lane) finished[lane] = output.finalize(states.at(lane));
      each_output(targets, units, [&](i64 lane, i64 at) { results[at] = finished[lane]; });
    });
  }

  template <class Write>
  MG_INLINE void each_output(const Target* targets, int units, Write&& write) const {
    const LaneTable table = plan->lanes[Position::output];
    for (i64 unit = 0, first = 0; unit < units; first += targets[unit++].columns) {
      const auto [start, columns] = targets[unit];
      if (table.spacing == Spacing::adjacent) {
        MG_EACH_LANE
        for (i64 column = 0; column < columns; ++column) write(first + column, start + column);
      } else {
        for (i64 column = 0; column < columns; ++column) {
          write(first + column, start + table.offsets[column]);
        }
      }
    }
  }
};

}  // namespace mgreduce
