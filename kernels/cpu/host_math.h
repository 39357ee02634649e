// Vector loops on host memory that run at once on the calling thread alone: for transports and file readers.
#pragma once

#include "kernels/call.h"

namespace fsdp::kernels::cpu {

/// y = x * factor, or y + x * factor (rounding the product first), between any two of fp32, bf16 and fp16.
void scale_now(const call::Out& y, const call::In& x, int64_t numel, float factor = 1);

}  // namespace fsdp::kernels::cpu
