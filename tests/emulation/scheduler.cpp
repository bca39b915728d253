// Runs a grid on the CPU, one block at a time, with each thread as a fiber.
#include "scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <vector>

Dimensions threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr unsigned warp = 32, stack_bytes = 1 << 17, guard_words = 1024;
constexpr unsigned long long poison = 0x7ff4deadbeef0badULL;

enum class Status { ready, at_shuffle, at_barrier, done };

struct Fiber {
  ucontext_t context;
  Status status;
  unsigned offered, received;
  int lanes;
  std::vector<char> stack = std::vector<char>(stack_bytes);
};

struct Range {
  uintptr_t begin, end;
};

using Entry = void (*)(const void*);

std::vector<Fiber> fibers;
std::vector<unsigned long long> shared;
ucontext_t scheduler;
Fiber* running;
Entry entry;
const void* arguments;
const Range *ranges, *ranges_end;
const char* fault;

void pause(Status status) {
  running->status = status;
  swapcontext(&running->context, &scheduler);
}

void run_thread() {
  entry(arguments);
  running->status = Status::done;
}

// Runs a warp up to its next barrier. Warps never overlap, so a missing barrier shows.
void run_warp(unsigned first, unsigned end) {
  while (!fault) {
    unsigned shuffling = 0;
    for (unsigned t = first; t < end; ++t) {
      running = &fibers[t];
      threadIdx = {t % blockDim.x, t / blockDim.x % blockDim.y, t / blockDim.x / blockDim.y};
      if (running->status == Status::ready) swapcontext(&scheduler, &running->context);
      shuffling += running->status == Status::at_shuffle;
    }
    if (shuffling == 0) return;
    if (shuffling != warp) fault = "a shuffle without its whole warp";
    for (unsigned t = first; t < end && !fault; ++t) {
      fibers[t].received = fibers[t ^ fibers[t].lanes].offered;
      fibers[t].status = Status::ready;
    }
  }
}

void run_block(unsigned threads, unsigned shared_words) {
  shared.assign(shared_words + guard_words, poison);
  for (unsigned t = 0; t < threads; ++t) {
    Fiber& fiber = fibers[t];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.data(), 0, stack_bytes};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, run_thread, 0);
    fiber.status = Status::ready;
  }
  const unsigned warps = (threads + warp - 1) / warp;
  // Alternating the order of warps exposes races in both directions.
  for (unsigned round = blockIdx.x + blockIdx.y; !fault; ++round) {
    for (unsigned w = 0; w < warps; ++w) {
      const unsigned first = (round % 2 ? warps - 1 - w : w) * warp;
      run_warp(first, std::min(first + warp, threads));
    }
    unsigned waiting = 0;
    for (unsigned t = 0; t < threads; ++t) {
      if (fibers[t].status == Status::at_barrier) fibers[t].status = Status::ready, ++waiting;
    }
    if (waiting == 0 || fault) break;
    if (waiting != threads) fault = "a barrier without its whole block";
  }
  if (std::count(shared.begin() + shared_words, shared.end(), poison) != guard_words) {
    fault = "a write beyond shared memory";
  }
}

}  // namespace

namespace emulation {

void barrier() { pause(Status::at_barrier); }

unsigned exchange(unsigned word, int lanes) {
  running->offered = word;
  running->lanes = lanes;
  pause(Status::at_shuffle);
  return running->received;
}

bool may_access(const void* address, unsigned long size) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  const auto holds = [&](const Range& range) { return range.begin <= at && at + size <= range.end; };
  if (at % size) {
    fault = "a misaligned access";
  } else if (std::none_of(ranges, ranges_end, holds)) {
    fault = "an access outside every allocation";
  }
  return !fault;
}

bool may_read(const void* address, unsigned long size) {
  return may_access(address, reinterpret_cast<uintptr_t>(address) % size ? size : 1);
}

bool may_update(const void* address, unsigned long size) {
  const auto at = reinterpret_cast<uintptr_t>(address), begin = uintptr_t(shared.data());
  const uintptr_t end = begin + 8 * (shared.size() - guard_words);
  return (begin <= at && at + size <= end && at % size == 0) || may_access(address, size);
}

void fail(const char* why) { fault = why; }

unsigned long long* shared_memory() { return shared.data(); }

}  // namespace emulation

// Returns null, or what went wrong.
extern "C" const char* run_grid(Entry kernel, const void* kernel_arguments, const Dimensions* grid,
                                const Dimensions* block, unsigned shared_bytes,
                                const Range* allocations, unsigned allocation_count) {
  entry = kernel, arguments = kernel_arguments, gridDim = *grid, blockDim = *block;
  ranges = allocations, ranges_end = allocations + allocation_count, fault = nullptr;
  const unsigned threads = blockDim.x * blockDim.y * blockDim.z;
  if (fibers.size() < threads) fibers.resize(threads);
  for (unsigned y = 0; y < gridDim.y && !fault; ++y) {
    for (unsigned x = 0; x < gridDim.x && !fault; ++x) {
      blockIdx = {x, y, 0};
      run_block(threads, shared_bytes / 8);
    }
  }
  return fault;
}
