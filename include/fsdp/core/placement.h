// Where a rank computes, and where it keeps what.
#pragma once

#include <cstdint>
#include <string_view>

namespace fsdp {

enum class DeviceChoice : uint8_t { kAuto, kCpu, kCuda };

/// Where shards, their gradients and the optimizer's state stay between uses. Off the device, the host updates them.
enum class Offload : uint8_t {
  kNone,
  kHost,  // Pinned host memory. On the CPU that is where they are anyway.
  kDisk,  // Files without a name, which no other job can see and which vanish however this one ends.
};

/// Returns "none", "cpu" or "disk", as the command spells them.
std::string_view to_string(Offload offload);

/// The most that a rank holds, in bytes, by where it lies and what it is for.
struct MemoryUse {
  struct Place {
    int64_t total() const { return parameters + gradients + optimizer + gathered + activations + workspaces; }

    int64_t parameters = 0, gradients = 0, optimizer = 0;
    int64_t gathered = 0;  // Whole units, and their whole gradients.
    int64_t activations = 0;
    int64_t workspaces = 0;  // The scratch memory of kernels, collectives and transfers.
  };

  Place device;  // Where the rank computes. On the CPU that is all of its memory, and `host` is empty.
  Place host, disk;
};

}  // namespace fsdp
