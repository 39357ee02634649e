// A test double for CUDA's runtime and libraries, on the CPU. This is its face to library stand-ins and to tests.
//
// It allows what the manuals allow at their least convenient: work runs late or early, in any legal order, and fresh
// memory holds NaNs. It says nothing about speed, and is no evidence that anything works on a GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <string_view>

namespace fsdp::emulator {

/// Prints the broken rule and aborts, so that no caller can overlook it.
[[noreturn]] void violation(std::string_view message);

inline void expect(bool condition, std::string_view message) {
  if (!condition) violation(message);
}

/// Runs `work` as a kernel would run: at some time after all that is on `stream`, which must be the current GPU's.
void enqueue(cudaStream_t stream, std::function<void()> work);

/// Likewise for work that depends on something outside the GPU. `attempt` is repeated until it returns true.
void enqueue_until(cudaStream_t stream, std::function<bool()> attempt);

/// Device addresses are not valid on the host: using one crashes. This gives the address at which enqueued work can
/// reach a range. It is a violation, naming `what`, unless that is empty or lies in one live allocation of the current
/// GPU. Kernels need not ask, since their arguments are translated.
void* reach_bytes(const void* data, int64_t bytes, std::string_view what);

template <class T>
T* reach(T* data, int64_t bytes, std::string_view what) {
  return static_cast<T*>(reach_bytes(data, bytes, what));
}

struct Settings {
  /// FSDP_EMULATOR_SEED picks the order of streams, blocks and threads. With 0, work runs only once the host waits for
  /// it; with 1, at once; with 2 to 9, at once on a single stream and late on the others. Higher seeds mix these.
  uint64_t seed = 0;
  int gpus = 8;                             // FSDP_EMULATOR_GPUS. CUDA_VISIBLE_DEVICES selects among them.
  int64_t memory_bytes = int64_t{4} << 30;  // FSDP_EMULATOR_MEMORY_BYTES, for each.
  int64_t foreign_bytes = 0;                // FSDP_EMULATOR_FOREIGN_BYTES: the part of that which other processes hold.
};

/// Starts afresh with these settings instead of the environment's. Nothing may be left on any GPU.
void reset(const Settings& settings);

/// Without working links, a GPU's calls of NCCL never end. NCCL reports broken links, but not silent ones.
enum class Links : uint8_t { kWorking, kSilent, kBroken };

void set_links(int ordinal, Links links);

struct Counters {
  int64_t launches = 0;          // Of kernels and of library work.
  int64_t allocations = 0;       // Of device memory, pinned memory and streams.
  int64_t synchronizations = 0;  // Calls that may block the host until the GPU has done something.
  int64_t live_bytes = 0;        // Of device memory.
  int64_t live_handles = 0;      // Streams, events, pinned buffers and NCCL communicators.
  int64_t communicators = 0;     // Of NCCL, made so far.
};

Counters counters(int ordinal);

}  // namespace fsdp::emulator
