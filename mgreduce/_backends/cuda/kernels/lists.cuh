// A tally that needs no lock for scattered labels. Threads link their elements into a list for each
// state. After a few patches the block synchronises, and one thread adds each list to its state.
#pragma once

#include "tallies.cuh"

namespace mgreduce {

// `Fields` numbers the operands that an entry holds, with -1 for the element's index. Entry 0 ends
// every list. It stays all zeros, and so links to itself.
template <class Team, class StateType, class Fields, class... Types>
struct ListedGroups : EveryGroup<Team, StateType, most_threads> {
  using Entry = Members<Fields, Types...>;
  static constexpr bool has_lists = true;

  // Some entries of a list, in place of a patch's elements.
  struct Batch {
    static constexpr int size = 8;
    struct Unused {
      template <class T>
      MG_INLINE operator T() const { return {}; }
    };

    Entry entries[size];
    bool filled[size];

    MG_INLINE bool present(int i) const { return filled[i]; }
    MG_INLINE i64 index(int i) const { return get<-1>(entries[i]); }
    MG_INLINE bool ascending() const { return false; }
    template <int K>
    MG_INLINE auto operand(int i) const -> decltype(get<K>(entries[i])) {
      return get<K>(entries[i]);
    }
    // An expression may evaluate the label too, which no entry holds.
    template <int K>
    MG_INLINE Unused operand(i64) const { return {}; }
  };

  int patches;   // how many of each thread's patches the lists hold
  int capacity;  // in entries

  MG_INLINE Entry* entries() const { return reinterpret_cast<Entry*>(this->states.end()); }
  MG_INLINE u16* links() const { return reinterpret_cast<u16*>(entries() + capacity); }
  MG_INLINE u32* heads() const { return reinterpret_cast<u32*>(links() + capacity); }
  MG_INLINE u64* end() const {
    return reinterpret_cast<u64*>(heads()) + (this->states.count + 1) / 2;
  }

  template <int... Numbers, class Elements>
  static MG_INLINE Entry entry_of(Sequence<Numbers...>, const Elements& elements, int i) {
    const auto field = [&](auto number) {
      if constexpr (decltype(number)::value == -1) {
        return elements.index(i);
      } else {
        return elements.template operand<decltype(number)::value>(i);
      }
    };
    return {{field(Constant<Numbers>{})}...};
  }

  // Links in each element whose bit in `chosen` is set. `patch` counts this thread's listed patches.
  template <class Elements, int Size>
  MG_INLINE void list(const Elements& elements, const int (&groups)[Size], u32 chosen,
                      int patch) const {
    const int first = 1 + patch * Size * most_threads + thread_in_block();
    u32 next[Size];
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      u32* head = heads() + this->slot(groups[i], Team::lane());
      next[i] = chosen >> i & 1 ? atomic_exchange(head, first + i * most_threads) : 0;
    }
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      entries()[first + i * most_threads] = entry_of(Fields{}, elements, i);
      links()[first + i * most_threads] = next[i];
    }
  }

  // Every thread of the block must call this, after a barrier.
  template <class FoldType>
  MG_INLINE void add_lists(const FoldType& fold) const {
#pragma unroll 1
    for (int slot = thread_in_block(); slot < this->states.count; slot += threads_in_block()) {
      u32 next = heads()[slot];
      if (!next) continue;
      StateType state = *this->states.at(slot);
      do {
        Batch batch;
#pragma unroll
        for (int i = 0; i < Batch::size; ++i, next = links()[next]) {
          batch.filled[i] = i == 0 || next;
          batch.entries[i] = entries()[next];
        }
        fold.add(state, batch);
      } while (next);
      *this->states.at(slot) = state;
      heads()[slot] = 0;
    }
    __syncthreads();
  }
};

}  // namespace mgreduce
