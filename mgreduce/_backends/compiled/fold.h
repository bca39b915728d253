// The fold: each lane adds to a state of its own, so that a loop over lanes becomes vector
// instructions. It knows no statistic but those of argmax.h.
#pragma once

#include "argmax.h"
#include "walk.h"
#include "weights.h"

namespace mgreduce {

template <class PieceType, class FoldType, bool Carries, int Capacity, class... Outputs>
struct LaneFold {
  using WalkType = Walk<PieceType>;
  using State = typename FoldType::StateType;
  using States = LaneStates<State, Capacity>;
  using TileType = typename PieceType::TileType;

  static constexpr bool is_lone_argmax = requires { LoneArgmax<FoldType, TileType, 2, true>::width; };
  // After so many batches of random data, most hold no new extreme for any of 16 lanes.
  static constexpr int settling_batches = 32;
  // Units with few lanes are finished together, so that merges and formulas fill vectors.
  static constexpr int most_units = 64;

  i64 addresses[sizeof...(Outputs)];  // of each result, or in the first, of the partial
  i64 has_partial;
  Tuple<Outputs...> outputs;
  FoldType fold;

  // A unit's outputs.
  struct Target {
    i64 start, columns;
  };

  MG_INLINE void run(const WalkType& walk) const {
    typename States::Storage storage[2];
    const States states{storage[0].items}, spare{storage[1].items};
    typename PieceType::Copies copies;
    Target targets[most_units];
    const i64 lanes = walk.nest().ways * walk.nest().columns;
    const int units = walk.nest().ways == 1 ? 1 : lesser(Capacity / lanes, i64(most_units));

    auto unit = walk.units();
    for (bool more = true; more;) {
      states.clear(round_up(units * lanes, PieceType::width));
      if constexpr (Carries) spare.clear(round_up(units * lanes, PieceType::width));
      int count = 0;
      while (more && count < units) {
        const i64 in_line = walk.left_in_line(unit);
        const int together = lesser(lesser(walk.nest().together, in_line), i64(units - count));
        add_units(walk, unit, together, {states.items + count * lanes}, copies);
        for (int i = 0; i < together; ++i, more = unit.advance()) {
          targets[count++] = {unit.position.output(), walk.columns_of(unit)};
        }
        if (!walk.left_in_line(unit)) more = unit.advance();  // past the unit that a line lacks
      }
      deliver(walk, merge_ways(walk, states, spare, count), targets, count);
    }
  }

  MG_INLINE void add_units(const WalkType& walk, const typename WalkType::Unit& unit, int units,
                           States states, typename PieceType::Copies& copies) const {
    const bool is_one_output = walk.nest().columns == 1 && walk.nest().ways > 1;
    i64 batches = 0;
    walk.each_tile(unit, units, copies, [&](const TileType& tile, Frame frame, bool is_whole) {
      const States unit_states{states.items + frame.unit * frame.pitch + frame.first};
      batches += frame.first == 0 && frame.unit == 0;
      if (is_whole) {
        add<PieceType::deep, true>(unit_states, tile, frame, is_one_output,
                                   batches > settling_batches);
      } else {
        add<PieceType::shallow, false>(unit_states, tile, frame, is_one_output, false);
      }
    });
  }

  template <int Depth, bool Whole>
  MG_INLINE void add(States all_states, const TileType& all_lanes, Frame frame, bool is_one_output,
                     bool is_settled) const {
    using Elements = typename TileType::template Elements<Depth, Whole>;
    const FoldType local_fold = fold;
    for (int unit = 0; unit < frame.units; ++unit) {
      for (i64 first = 0; first < frame.lanes; first += PieceType::width) {
        const TileType tile = all_lanes.from(unit, first);
        const States states{all_states.items + unit * frame.pitch + first};
        tile.template prefetch<Depth, Whole>(0);
        if constexpr (is_lone_argmax) {
          const LoneArgmax<FoldType, TileType, Depth, Whole> argmax{local_fold, tile};
          const States receivers{states.items - (is_one_output ? frame.first + first : 0)};
          argmax.add(receivers, is_one_output, is_settled);
          continue;
        }
        side_by_side<PieceType::width>(0, [&](i64 lane) {
          State state = states.at(lane);
          if constexpr (Carries) {
            const States carries{states.items + sizeof(typename States::Storage) / 8};  // the spare
            State carry = carries.at(lane);
            add_carrying(local_fold, state, carry, Elements(tile, lane));
            carries.set(lane, carry);
          } else {
            local_fold.add(state, Elements(tile, lane));
          }
          states.set(lane, state);
        });
      }
    }
  }

  // Leaves one state for each column of each unit.
  MG_INLINE States merge_ways(const WalkType& walk, States from, States to, i64 units) const {
    const i64 ways = walk.nest().ways, columns = walk.nest().columns;
    const auto turn = [&] {
      const States before = from;
      from = to;
      to = before;
    };
    if (is_lone_argmax && ways > 1 && columns == 1) {  // only a unit's first state was used
      for (i64 unit = 0; unit < units; ++unit) to.set(unit, from.at(unit * ways));
      return to;
    }
    if (ways > 1 && columns > 1) {  // a column's ways must be neighbours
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
      each_lane(units * columns * left, [&](i64 lane) {
        State state = from.at(2 * lane);
        merge(state, from.at(2 * lane + 1));
        to.set(lane, state);
      });
    }
    return from;
  }

  MG_INLINE void deliver(const WalkType& walk, States states, const Target* targets,
                         int units) const {
    const LaneTable& table = walk.nest().outputs;
    if (has_partial) {
      auto* partial = reinterpret_cast<State*>(addresses[0]);
      each_output(table, targets, units,
                  [&](i64 lane, i64 at) { merge(partial[at], states.at(lane)); });
      return;
    }
    static_for<sizeof...(Outputs)>([&](auto number) {
      constexpr int k = decltype(number)::value;
      using Result = typename Nth<k, Outputs...>::Result;
      const auto output = get<k>(outputs);
      Result finished[Capacity], *results = reinterpret_cast<Result*>(addresses[k]);
      each_lane(units * walk.nest().columns,
                [&](i64 lane) { finished[lane] = output.finalize(states.at(lane)); });
      each_output(table, targets, units, [&](i64 lane, i64 at) { results[at] = finished[lane]; });
    });
  }

  template <class Write>
  static MG_INLINE void each_output(const LaneTable table, const Target* targets, int units,
                                    Write&& write) {
    for (i64 unit = 0, first = 0; unit < units; first += targets[unit++].columns) {
      const i64 start = targets[unit].start, columns = targets[unit].columns;
      if (table.spacing == LaneSpacing::adjacent) {
        MG_INDEPENDENT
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
