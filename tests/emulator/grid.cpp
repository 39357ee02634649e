#include "tests/emulator/grid.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "tests/emulator/emulator.h"
#include "tests/emulator/fiber.h"
#include "tests/emulator/kernel.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/shared_memory.h"

constinit thread_local uint3 threadIdx{}, blockIdx{};
constinit thread_local dim3 blockDim, gridDim;

namespace fsdp::emulator {
namespace {

enum class WarpCall : uint8_t { kSynchronize, kShuffle, kBallot };

struct PendingCopy {
  void* to;
  const void* from;
  size_t bytes;
  size_t batch;
};

struct Thread {
  uint3 index{};
  unsigned warp = 0;
  unsigned lane = 0;
  Fiber* fiber = nullptr;  // Once it has had to wait.
  // Its part in a warp's call. The value is replaced by the result.
  WarpCall call{};
  unsigned mask = 0;
  unsigned source_lane = 0;
  uint64_t value = 0;
  std::vector<PendingCopy> copies{};
  size_t committed_batches = 0;
};

uint3 unflatten(uint64_t flat, dim3 extent) {
  return {static_cast<unsigned>(flat % extent.x), static_cast<unsigned>(flat / extent.x % extent.y),
          static_cast<unsigned>(flat / extent.x / extent.y)};
}

constinit thread_local GridRunner::Block* running = nullptr;

}  // namespace

class GridRunner::Block {
 public:
  explicit Block(uint64_t seed) : random_(seed) {}

  void run_grid(const Kernel& kernel) {
    kernel_ = &kernel;
    prepare_threads();
    const std::span<std::byte> shared = shared_memory_of(kernel.address());
    const uint64_t blocks = uint64_t{gridDim.x} * gridDim.y * gridDim.z;
    const uint64_t first = random_() % blocks;
    const bool backwards = random_() % 2 == 1;
    cooperates_ = true;
    for (uint64_t i = 0; i < blocks; ++i) {
      // Threads that never meet have no use for shared memory.
      if (std::exchange(cooperates_, false)) poison(shared.data(), shared.size());
      blockIdx = unflatten((first + (backwards ? blocks - i : i)) % blocks, gridDim);
      run_block();
    }
  }

  Thread& current() { return *current_; }

  void synchronize(int line) {
    cooperates_ = true;
    if (!at_barrier_.empty() && line != barrier_line_) {
      report(fmt::format("threads wait at different barriers, on lines {} and {}", barrier_line_, line));
    }
    barrier_line_ = line;
    at_barrier_.push_back(current_);
    if (at_barrier_.size() == threads_.size()) {
      at_barrier_.clear();
      release_all();
    }
    suspend();
  }

  uint64_t meet_warp(WarpCall call, unsigned mask, uint64_t value, unsigned source_lane) {
    Thread& self = *current_;
    if ((mask >> self.lane & 1) == 0) report("a lane is missing from the mask of its own warp call");
    cooperates_ |= call == WarpCall::kSynchronize;
    self.call = call;
    self.mask = mask;
    self.value = value;
    self.source_lane = source_lane;
    waiting_lanes_[self.warp] |= 1U << self.lane;
    if ((waiting_lanes_[self.warp] & mask) == mask) complete(self);
    suspend();
    return self.value;
  }

 private:
  void prepare_threads() {
    threads_.resize(size_t{blockDim.x} * blockDim.y * blockDim.z);
    for (unsigned i = 0; i < threads_.size(); ++i) {
      threads_[i] = {.index = unflatten(i, blockDim), .warp = i / kWarpSize, .lane = i % kWarpSize};
    }
    warp_order_.resize((threads_.size() + kWarpSize - 1) / kWarpSize);
    std::iota(warp_order_.begin(), warp_order_.end(), 0);
  }

  void run_block() {
    unfinished_ = threads_.size();
    release_all();
    resume_next(host_, false);
    if (unfinished_ == 0) return;
    report(at_barrier_.empty() ? "a warp call waits for lanes that ended, or that make another call"
                               : fmt::format("only {} of {} threads reach the barrier on line {}", at_barrier_.size(),
                                             threads_.size(), barrier_line_));
  }

  void release_all() {
    std::ranges::shuffle(warp_order_, random_);
    for (const unsigned warp : warp_order_) {
      const size_t lanes = std::min<size_t>(kWarpSize, threads_.size() - size_t{warp} * kWarpSize);
      release(warp, ~0U >> (kWarpSize - lanes));
    }
  }

  void release(unsigned warp, unsigned mask) {
    const auto scramble = static_cast<unsigned>(random_() % kWarpSize);
    for (unsigned i = 0; i < kWarpSize; ++i) {
      const unsigned lane = i ^ scramble;
      if ((mask >> lane & 1) != 0) runnable_.push_back(&threads_[warp * kWarpSize + lane]);
    }
  }

  /// Gives each lane of `last`'s call its result, unless some of them wait in another call.
  void complete(const Thread& last) {
    Thread* lanes = &threads_[size_t{last.warp} * kWarpSize];
    std::array<uint64_t, kWarpSize> values;
    values.fill(~uint64_t{0});
    uint64_t votes = 0;
    for (unsigned rest = last.mask; rest != 0; rest &= rest - 1) {
      const Thread& each = lanes[std::countr_zero(rest)];
      if (each.mask != last.mask || each.call != last.call) return;
      values[each.lane] = each.value;
      votes |= (each.value & 1) << each.lane;
    }
    for (unsigned rest = last.mask; rest != 0; rest &= rest - 1) {
      Thread& each = lanes[std::countr_zero(rest)];
      each.value = last.call == WarpCall::kBallot ? votes : values[each.source_lane];
    }
    waiting_lanes_[last.warp] &= ~last.mask;
    release(last.warp, last.mask);
  }

  void suspend() {
    current_->fiber = fiber_;
    resume_next(*fiber_, false);
  }

  /// Makes the next runnable thread current, on its fiber. A fiber that is `idle` takes on a new thread itself.
  void resume_next(Fiber& from, bool idle) {
    Fiber* to = &host_;
    if (!runnable_.empty()) {
      current_ = runnable_.back();
      runnable_.pop_back();
      threadIdx = current_->index;
      to = std::exchange(current_->fiber, nullptr);
      if (to == nullptr) to = idle ? &from : idle_fiber();
    }
    if (to == &from) return;
    if (idle) idle_fibers_.push_back(&from);
    fiber_ = to;
    from.switch_to(*to);
  }

  Fiber* idle_fiber() {
    if (idle_fibers_.empty()) return fibers_.emplace_back(std::make_unique<Fiber>(&work)).get();
    Fiber* fiber = idle_fibers_.back();
    idle_fibers_.pop_back();
    return fiber;
  }

  /// A fiber may sleep here across launches, and wake on another of the host's threads.
  [[noreturn]] static void work() {
    Block& block = *running;
    for (block.fiber_->arrive();;) block.run_current();
  }

  [[gnu::noinline]] void run_current() {
    kernel_->run();
    if (!current_->copies.empty()) report("a thread ends without waiting for its copies to shared memory");
    --unfinished_;
    resume_next(*fiber_, true);
  }

  [[noreturn]] static void report(std::string_view problem) {
    violation(fmt::format("in block ({}, {}, {}), {}", blockIdx.x, blockIdx.y, blockIdx.z, problem));
  }

  std::minstd_rand random_;
  const Kernel* kernel_ = nullptr;
  std::vector<Thread> threads_;
  std::vector<unsigned> warp_order_;
  std::vector<Thread*> runnable_;  // A stack, so that a warp that has just met runs on before any other.
  std::vector<Thread*> at_barrier_;
  int barrier_line_ = 0;
  std::array<unsigned, 32> waiting_lanes_{};
  size_t unfinished_ = 0;
  bool cooperates_ = false;
  Thread* current_ = nullptr;
  Fiber host_;
  Fiber* fiber_ = nullptr;
  std::vector<std::unique_ptr<Fiber>> fibers_;
  std::vector<Fiber*> idle_fibers_;
};

GridRunner::GridRunner(uint64_t seed) : block_(std::make_unique<Block>(seed + 1)) {}

GridRunner::~GridRunner() = default;

void GridRunner::run(const Kernel& kernel, dim3 grid, dim3 block) {
  gridDim = grid;
  blockDim = block;
  running = block_.get();
  block_->run_grid(kernel);
  running = nullptr;
}

bool inside_kernel() { return running != nullptr; }

void synchronize_block(int line) { running->synchronize(line); }

void synchronize_warp(unsigned mask) { running->meet_warp(WarpCall::kSynchronize, mask, 0, 0); }

uint64_t shuffle(unsigned mask, uint64_t value, unsigned source_lane) {
  return running->meet_warp(WarpCall::kShuffle, mask, value, source_lane);
}

unsigned ballot(unsigned mask, bool predicate) {
  return static_cast<unsigned>(running->meet_warp(WarpCall::kBallot, mask, predicate ? 1 : 0, 0));
}

unsigned this_lane() { return running->current().lane; }

void start_copy(void* to, const void* from, size_t bytes) {
  const uintptr_t addresses = reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from);
  expect((bytes == 4 || bytes == 8 || bytes == 16) && addresses % bytes == 0,
         "an asynchronous copy has 4, 8 or 16 bytes, and both of its addresses are aligned to that");
  poison(to, bytes);
  Thread& self = running->current();
  self.copies.push_back({to, from, bytes, self.committed_batches});
}

void commit_copies() { ++running->current().committed_batches; }

void finish_copies(size_t batches) {
  Thread& self = running->current();
  const auto is_due = [&](const PendingCopy& copy) { return copy.batch + batches < self.committed_batches; };
  for (const PendingCopy& copy : self.copies) {
    if (is_due(copy)) std::memcpy(copy.to, copy.from, copy.bytes);
  }
  std::erase_if(self.copies, is_due);
}

}  // namespace fsdp::emulator
