#pragma once

#include <array>
#include <memory>
#include <string>
#include <string_view>

#include "runtime/pool.h"
#include "runtime/stream.h"
#include "runtime/timeline.h"

namespace fsdp {

/// What memory is for. A device has a pool for each.
enum class Use : uint8_t {
  kParameters,   // This rank's shards of the weights.
  kGradients,    // The gradients of those shards.
  kOptimizer,    // The optimizer's state for those shards.
  kGathered,     // Whole units, while they compute.
  kReduce,       // Whole units' gradients, until they are reduced.
  kActivations,  // Only the compute stream uses activations, so their blocks need no fences.
  kWorkspace,    // The scratch space of kernels, which needs no fences either.
  kStaging,      // Where communicators receive what they then reduce.
  // These two are host memory on every device, and pinned where that speeds up copies.
  kOffloaded,  // What waits off the device for its next use.
  kTransfer,   // What passes through the host, as on its way to a file.
};

inline constexpr std::array kUses{Use::kParameters,  Use::kGradients, Use::kOptimizer, Use::kGathered,  Use::kReduce,
                                  Use::kActivations, Use::kWorkspace, Use::kStaging,   Use::kOffloaded, Use::kTransfer};

std::string_view to_string(Use use);

/// One rank's processor and its memory. It must outlive its tensors, streams and events.
class Device {
 public:
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual std::string name() const = 0;
  /// The device's index among those of its kind that the process sees.
  virtual int ordinal() const { return 0; }

  /// The stream that models compute on.
  virtual Stream& compute() = 0;
  /// Makes another stream, which runs beside the compute stream.
  virtual std::unique_ptr<Stream> make_stream() = 0;
  /// Makes a stream that runs on a thread of the host, whatever the device.
  virtual std::unique_ptr<Stream> make_host_stream();
  /// True for a DryDevice, which counts memory and time but runs nothing.
  virtual bool dry() const { return false; }

  /// Copies from the host on the compute stream. `from` may be reused as soon as this returns.
  virtual void upload(void* to, const void* from, int64_t bytes) = 0;
  /// Copies to the host on the compute stream, and waits for it.
  virtual void download(void* to, const void* from, int64_t bytes);

  Space space() const { return pools_.front()->space(); }
  Pool& pool(Use use) const { return *pools_[static_cast<size_t>(use)]; }

  /// Sums the statistics of the pools in the device's own memory. Pools never shrink, so reserved_bytes is the most
  /// that the device has held.
  PoolStats total_stats() const;
  /// The limit on what those pools hold together. A request that would pass it throws OutOfMemory.
  Budget& budget() { return budget_; }
  /// Lends the calling thread host memory that is idle between steps. The block is empty if there is none so large.
  Block borrow_idle(int64_t bytes);

  Timeline& timeline() { return timeline_; }

 protected:
  Device(const std::shared_ptr<Allocator>& own, const std::shared_ptr<Allocator>& host);

 private:
  std::string explain_shortage(Use use, int64_t bytes) const;

  Budget budget_;
  Timeline timeline_;
  std::array<std::unique_ptr<Pool>, kUses.size()> pools_;
};

}  // namespace fsdp
