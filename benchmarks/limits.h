// What one core of this machine can do at best, for each benchmark to be shown beside.
#pragma once

#include <benchmark/benchmark.h>

#include <functional>

#include "runtime/work.h"

namespace fsdp::benchmarks {

/// Runs the benchmark's loop, and labels it with the rate of `work` and the limit for that. Products have that of fused
/// multiply-adds in registers, and the rest that of a memcpy which reads and writes as many bytes.
void run_beside_limit(benchmark::State& state, const Work& work, const std::function<void()>& iteration);

}  // namespace fsdp::benchmarks
