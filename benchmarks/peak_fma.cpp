#include "benchmarks/peak_fma.h"

#include <benchmark/benchmark.h>

#include "kernels/cpu/targets.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "benchmarks/peak_fma.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace fsdp::benchmarks::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// There are enough chains to hide the latency of each.
template <class... Chains>
HWY_INLINE double run_chains(int64_t rounds, Chains... chains) {
  const hn::ScalableTag<float> tag;
  const auto half = hn::Set(tag, 0.5F);
  for (int64_t round = 0; round < rounds; ++round) ((chains = hn::MulAdd(chains, half, half)), ...);
  benchmark::DoNotOptimize((hn::GetLane(chains) + ...));
  return 2 * static_cast<double>(rounds * sizeof...(chains) * hn::Lanes(tag));
}

double run_rounds(int64_t rounds) {
  const hn::ScalableTag<float> d;
  return run_chains(rounds, hn::Iota(d, 2), hn::Iota(d, 3), hn::Iota(d, 4), hn::Iota(d, 5), hn::Iota(d, 6),
                    hn::Iota(d, 7), hn::Iota(d, 8), hn::Iota(d, 9), hn::Iota(d, 10), hn::Iota(d, 11), hn::Iota(d, 12),
                    hn::Iota(d, 13));
}

}  // namespace
}  // namespace fsdp::benchmarks::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fsdp::benchmarks {

HWY_EXPORT(run_rounds);  // NOLINT(modernize-avoid-c-arrays)

double multiply_in_registers(int64_t rounds) { return HWY_DYNAMIC_DISPATCH(run_rounds)(rounds); }

}  // namespace fsdp::benchmarks
#endif
