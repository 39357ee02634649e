#include "runtime/device.h"

#include <fmt/core.h>

#include "fsdp/core/format.h"
#include "runtime/host_stream.h"

namespace fsdp {

std::string_view to_string(Use use) {
  switch (use) {
    case Use::kParameters: return "parameters";
    case Use::kGradients: return "gradients";
    case Use::kOptimizer: return "optimizer state";
    case Use::kGathered: return "gathered units";
    case Use::kReduce: return "reduce buffers";
    case Use::kActivations: return "activations";
    case Use::kWorkspace: return "workspace";
    case Use::kStaging: return "receive buffers";
    case Use::kOffloaded: return "offloaded data in host memory";
    case Use::kTransfer: return "transfer buffers in host memory";
  }
  return "unknown";
}

Device::Device(const std::shared_ptr<Allocator>& own, const std::shared_ptr<Allocator>& host) {
  for (const Use use : kUses) {
    const auto& allocator = use >= Use::kOffloaded ? host : own;
    pools_[static_cast<size_t>(use)] = std::make_unique<Pool>(
        allocator, [this, use](int64_t bytes) { return explain_shortage(use, bytes); },
        allocator->space() == own->space() ? &budget_ : nullptr);
  }
}

std::unique_ptr<Stream> Device::make_host_stream() { return make_thread_stream(); }

Block Device::borrow_idle(int64_t bytes) {
  if (space() != Space::kHost) return {};
  for (const Use use : {Use::kReduce, Use::kGathered, Use::kActivations}) {
    if (Block block = pool(use).borrow(bytes, compute()); block.bytes() > 0) return block;
  }
  return {};
}

void Device::download(void* to, const void* from, int64_t bytes) {
  // A copy to pageable memory would do this wait inside the driver, under a lock that a watchdog needs.
  compute().synchronize();
  compute().copy(to, from, bytes);
  compute().synchronize();
}

PoolStats Device::total_stats() const {
  PoolStats total;
  for (const auto& each : pools_) {
    if (each->space() != space()) continue;
    const PoolStats stats = each->stats();
    total.live_bytes += stats.live_bytes;
    total.peak_live_bytes += stats.peak_live_bytes;
    total.reserved_bytes += stats.reserved_bytes;
    total.system_allocations += stats.system_allocations;
  }
  return total;
}

std::string Device::explain_shortage(Use use, int64_t bytes) const {
  std::string held;
  for (const Use each : kUses) {
    const int64_t reserved = pool(each).stats().reserved_bytes;
    if (reserved > 0)
      held += fmt::format("{}{} of {}", held.empty() ? "" : ", ", format_bytes(reserved), to_string(each));
  }
  const bool over_budget = pool(use).space() == space() && !budget_.allows(std::max(bytes, Pool::kMinSegmentBytes));
  return fmt::format("out of memory on {}: no room{} for {} more of {}, beside {}", name(),
                     over_budget ? " in the budget of " + format_bytes(budget_.limit()) : "", format_bytes(bytes),
                     to_string(use), held.empty() ? "nothing else" : held);
}

}  // namespace fsdp
