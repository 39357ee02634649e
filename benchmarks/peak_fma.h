#pragma once

#include <cstdint>

namespace fsdp::benchmarks {

/// Runs `rounds` of independent fused multiply-adds on the widest vectors, and returns how many FLOPs that was.
double multiply_in_registers(int64_t rounds);

}  // namespace fsdp::benchmarks
