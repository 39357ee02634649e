// The emulator's state, which like a driver's belongs to the process.
#pragma once

#include <atomic>
#include <mutex>

#include "tests/emulator/emulator.h"
#include "tests/emulator/grid.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/scheduler.h"

namespace fsdp::emulator {

struct Gpu {
  Gpu(int index, int slot, const Settings& settings)
      : ordinal(index),
        bus(slot),
        foreign_bytes(settings.foreign_bytes),
        memory(settings.memory_bytes - settings.foreign_bytes),
        grids(settings.seed),
        scheduler(index, settings.seed) {}

  int ordinal;  // Among the visible ones.
  int bus;      // Among all of the machine's.
  int64_t foreign_bytes;
  Memory memory;
  GridRunner grids;  // For the scheduler's tasks only.
  Scheduler scheduler;
  std::atomic<int64_t> launches = 0, allocations = 0, synchronizations = 0, live_handles = 0, communicators = 0;

  // Made when it is first named, since seeds choose streams by their order.
  cudaStream_t legacy_stream = nullptr;
  std::once_flag legacy_stream_made;

  std::atomic<Links> links = Links::kWorking;
  Marker last_nccl_start;
  std::shared_ptr<const bool> last_nccl_finished;
};

int visible_gpus();
Gpu& gpu(int ordinal);

/// What CUDA keeps for each thread.
struct ThreadState {
  int ordinal = 0;
  cudaError_t last_error = cudaSuccess;
  bool in_host_function = false;
};

ThreadState& this_thread();
Gpu& current_gpu();

/// A violation unless it is a live stream of the current GPU.
std::shared_ptr<Queue> queue_of(cudaStream_t stream);

}  // namespace fsdp::emulator
