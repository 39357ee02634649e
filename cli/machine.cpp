// The commands that measure a machine: fsdp bench and selftest.
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "cli/check.h"
#include "cli/commands.h"

namespace fsdp::cli {
namespace {

using Verdict = SelftestResult::Verdict;

std::string bench_as_json(std::string_view workload, int ranks, const BenchResult& result) {
  const auto rounded = [](double value) { return std::round(value * 1e3) / 1e3; };
  const auto ms = [&](double seconds) { return rounded(seconds * 1e3); };
  const nlohmann::ordered_json json{{"workload", workload},
                                    {"device", result.device},
                                    {"ranks", ranks},
                                    {"threads", result.threads},
                                    {"steps", result.steps},
                                    {"global_batch", result.global_batch},
                                    {"micro_batch", result.micro_batch},
                                    {"items_per_step", rounded(result.items_per_step)},
                                    {"step_ms", rounded(result.step_ms)},
                                    {"items_per_s", rounded(result.items_per_second())},
                                    {"peak_bytes", result.last.peak_bytes},
                                    {"activation_bytes", result.activation_bytes},
                                    {"loss", result.last.loss},
                                    {"products_ms", ms(result.time.matmuls)},
                                    {"other_kernels_ms", ms(result.time.other_kernels)},
                                    {"exposed_communication_ms", ms(result.time.communication)},
                                    {"optimizer_ms", ms(result.time.optimizer)},
                                    {"data_wait_ms", ms(result.time.data)},
                                    {"exposed_offload_ms", ms(result.time.offload)},
                                    {"other_ms", ms(result.time.idle)},
                                    {"matrix_gflops", rounded(result.peak_flop_rate / 1e9)},
                                    {"matrix_share", rounded(result.matmul_share())}};
  std::string text;
  for (const auto& [key, value] : json.items()) {
    text += fmt::format(R"({}"{}": {})", text.empty() ? "{" : ", ", key, value.dump());
  }
  return text + "}\n";
}

std::string bench_as_text(std::string_view workload, const Job& job, const BenchResult& result) {
  std::string text = fmt::format("{} with {}: {:.2f} ms a step (median of {}), {} {}/s, {} per rank\n", workload,
                                 job.describe(), result.step_ms, result.steps, format_count(result.items_per_second()),
                                 result.item_noun, format_bytes(result.last.peak_bytes));
  for (const std::string& line : result.profile) text += fmt::format("  {}\n", line);
  return text + fmt::format(
                    "  matmuls take {} at {:.0f} GFLOP/s. The whole step runs at {:.0f}% of the {:.0f} GFLOP/s of "
                    "large matrices\n",
                    format_seconds(result.time.matmuls), result.flops / result.time.matmuls / 1e9,
                    100 * result.matmul_share(), result.peak_flop_rate / 1e9);
}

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

void run(const BenchCommand& command, Console& console) {
  Job job = console.process.connect(command.job);
  const BenchResult result = bench(job, command.workload, command.inputs, command.options);
  console.print(command.json ? bench_as_json(command.workload, job.size(), result)
                             : bench_as_text(command.workload, job, result));
}

void run(const SelftestCommand& command, Console& console) {
  Job job = console.process.connect(command.job);
  const int64_t rows = command.rows.value_or(job.on_gpu() ? 8192 : 512);
  console.print(fmt::format("{}, against the CPU in fp32, with {} rows\n{:<28} {:<5} {:>8} {:>9}\n", job.describe(),
                            rows, "operation", "dtype", "error", "rate"));
  const std::vector<SelftestResult> results = run_selftest(
      job, rows, command.repeats, [&](const SelftestResult& result) { console.print(selftest_row(result)); });
  if (job.size() == 1) console.print("Collectives need two ranks or more: run this under mpirun to check them.\n");

  const auto count = [&](Verdict verdict) { return std::ranges::count(results, verdict, &SelftestResult::verdict); };
  const int64_t checked = std::ssize(results) - count(Verdict::kSkipped);
  const int64_t failed = checked - count(Verdict::kPassed);
  require(failed == 0,
          "{} of {} checks failed with {}. Do not train there; report the table above with the driver's version",
          failed, checked, job.describe());
  console.print(fmt::format("All {} checks passed.\n", checked));
}

}  // namespace fsdp::cli
