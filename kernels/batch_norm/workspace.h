#pragma once

#include "kernels/batch_norm/calls.h"

namespace fsdp::kernels::cpu {

/// The rows in one block of batch norm's sums.
inline constexpr int64_t kChannelRows = 64;

}  // namespace fsdp::kernels::cpu
