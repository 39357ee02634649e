#include "benchmarks/limits.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <vector>

#include "benchmarks/peak_fma.h"

namespace fsdp::benchmarks {
namespace {

double seconds_of(const std::function<void()>& body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double best_seconds(const std::function<void()>& body) {
  constexpr int kRepeats = 10;
  double best = seconds_of(body);
  for (int repeat = 1; repeat < kRepeats; ++repeat) best = std::min(best, seconds_of(body));
  return best;
}

double fma_rate() {
  double flops = 0;
  const double seconds = best_seconds([&] { flops = multiply_in_registers(1 << 20); });
  return flops / seconds;
}

double memcpy_rate(int64_t bytes) {
  const std::vector<char> from(bytes / 2, 1);
  std::vector<char> to(from.size());
  return static_cast<double>(bytes) / best_seconds([&] {
           std::memcpy(to.data(), from.data(), to.size());
           benchmark::DoNotOptimize(to.data());
           benchmark::ClobberMemory();
         });
}

}  // namespace

void run_beside_limit(benchmark::State& state, const Work& work, const std::function<void()>& iteration) {
  const double seconds = seconds_of([&] {
    for ([[maybe_unused]] const auto each : state) iteration();
  });
  const bool matmuls = work.flops > 0;
  const double rate =
      (matmuls ? work.flops : static_cast<double>(work.bytes)) * static_cast<double>(state.iterations()) / seconds;
  const double limit = matmuls ? fma_rate() : memcpy_rate(work.bytes);
  state.SetLabel(fmt::format("{:5.1f} {}/s, {:3.0f}% of {}'s {:.1f}", rate / 1e9, matmuls ? "GFLOP" : "GB",
                             100 * rate / limit, matmuls ? "FMA" : "memcpy", limit / 1e9));
}

}  // namespace fsdp::benchmarks
