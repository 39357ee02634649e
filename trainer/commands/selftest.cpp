#include "platform/selftest.h"

#include <algorithm>

#include "runtime/check.h"
#include "trainer/commands/setup.h"

namespace fsdp::trainer {
namespace {

using Verdict = SelftestResult::Verdict;

std::string selftest_row(const SelftestResult& result) {
  if (result.verdict == Verdict::kSkipped) return fmt::format("{:<28} skipped: {}\n", result.operation, result.reason);
  const std::string start = fmt::format("{:<28} {:<5}", result.operation, to_string(result.dtype));
  if (result.verdict == Verdict::kRefused) return fmt::format("{}  FAILED: {}\n", start, result.reason);
  const std::string rate = result.flops_per_second > 0 ? fmt::format("{:9.3f} TFLOP/s", result.flops_per_second / 1e12)
                                                       : fmt::format("{:9.1f} GB/s", result.bytes_per_second / 1e9);
  return fmt::format("{} {:8.1e} {}{}\n", start, result.error, rate,
                     result.verdict == Verdict::kWrong ? "  FAILED" : "");
}

}  // namespace

void run(const SelftestOptions& options, MpiJob& job) {
  const Rank rank(job, options.job);
  const int64_t rows = options.rows.value_or(rank.device().space() == Space::kHost ? 512 : 8192);
  print(job, fmt::format("{}, against the CPU in fp32, with {} rows\n{:<28} {:<5} {:>8} {:>9}\n", rank.describe(), rows,
                         "operation", "dtype", "error", "rate"));
  const std::vector<SelftestResult> results =
      run_selftest(rank.backend(), rank.communicator(), {rows, options.repeats, rank.threads()},
                   [&](const SelftestResult& result) { print(job, selftest_row(result)); });
  if (rank.host().size() == 1) print(job, "Collectives need two ranks or more: run this under mpirun to check them.\n");

  const auto count = [&](Verdict verdict) { return std::ranges::count(results, verdict, &SelftestResult::verdict); };
  const int64_t checked = std::ssize(results) - count(Verdict::kSkipped);
  const int64_t failed = checked - count(Verdict::kPassed);
  require(failed == 0,
          "{} of {} checks failed on {}. Do not train on it; report the table above with its driver's version", failed,
          checked, rank.device().name());
  print(job, fmt::format("All {} checks passed.\n", checked));
}

}  // namespace fsdp::trainer
