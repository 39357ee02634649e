#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>

#include "collectives/agreement.h"
#include "kernels/cpu/backend.h"
#include "kernels/not_built.h"
#include "runtime/check.h"
#include "trainer/commands/setup.h"
#include "trainer/selftest/check.h"

namespace fsdp::trainer {
namespace {

using selftest::Bench;
using selftest::Check;
using selftest::Operation;

/// Of the largest difference over the largest value. For the half types, a few roundings of that value; for fp32, what
/// a sum of thousands of terms loses in another order.
double tolerance(DType dtype) { return dtype == DType::kBFloat16 ? 0x1p-6 : dtype == DType::kFloat16 ? 0x1p-9 : 2e-5; }

double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  double difference = 0;
  double largest = std::numeric_limits<float>::min();
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!std::isfinite(actual[i])) return HUGE_VAL;
    difference = std::max<double>(difference, std::abs(actual[i] - expected[i]));
    largest = std::max<double>(largest, std::abs(expected[i]));
  }
  return difference / largest;
}

std::string measure_rate(Bench& bench, const Operation& operation, int repeats) {
  bench.communicator.host().barrier("timing");
  const auto started = std::chrono::steady_clock::now();
  for (int i = 0; i < repeats; ++i) operation.enqueue();
  bench.backend.device().compute().synchronize();
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count() / repeats;
  if (operation.flops > 0) return fmt::format("{:9.3f} TFLOP/s", operation.flops / seconds / 1e12);
  int64_t bytes = 0;
  for (const auto* tensors : {&operation.inputs, &operation.outputs}) {
    for (const Tensor& tensor : *tensors) bytes += tensor.bytes();
  }
  return fmt::format("{:9.1f} GB/s", static_cast<double>(bytes) / seconds / 1e9);
}

/// Compares with the CPU in fp32, on the same rounded inputs, and returns the worst error of this rank's outputs.
double measure_error(Bench& bench, const Operation& operation, Bench& reference, const Check& check) {
  const Operation expected = check.prepare(reference);
  expected.enqueue();
  operation.enqueue();
  double error = 0;
  for (size_t i = 0; i < operation.outputs.size(); ++i) {
    error = std::max(error, relative_error(bench.read(operation.outputs[i]), reference.read(expected.outputs[i])));
  }
  return error;
}

struct CheckResult {
  bool passed = false;
  std::string text;  // The rest of the table's row.
};

/// Collective. An operation that a library refuses on some rank fails its own check, and the other checks still run.
CheckResult run_check(const Check& check, Bench& bench, Bench& reference, DType dtype, int repeats) {
  Operation operation;
  std::array<double, 1> error{};
  std::optional<std::string> refusal;
  try {
    operation = check.prepare(bench);
    error[0] = measure_error(bench, operation, reference, check);
  } catch (const kernels::NotBuilt&) {
    throw;
  } catch (const Error& failure) {
    refusal = failure.what();
  }
  Communicator& host = reference.communicator;
  if (const auto first = first_complaint(host, refusal, check.name)) return {false, " FAILED: " + first->describe()};
  host.all_reduce(Tensor::borrow(error), Reduction::kMax, check.name).wait();
  const bool passed = error[0] <= tolerance(dtype);
  return {passed,
          fmt::format("{:8.1e} {}{}", error[0], measure_rate(bench, operation, repeats), passed ? "" : "  FAILED")};
}

}  // namespace

void run(const SelftestOptions& options, MpiJob& job) {
  Rank rank(job, options.job);
  Backend& backend = rank.backend();
  const std::unique_ptr<Backend> cpu = make_cpu_backend(rank.threads());
  const bool on_cpu = backend.device().space() == Space::kHost;
  const int64_t rows = options.rows.value_or(on_cpu ? 512 : 8192);

  std::vector<Check> checks = selftest::kernel_checks();
  std::ranges::copy(selftest::vision_checks(), std::back_inserter(checks));
  if (rank.host().size() > 1) std::ranges::copy(selftest::collective_checks(), std::back_inserter(checks));
  print(job, fmt::format("{}, against the CPU in fp32, with {} rows\n{:<28} {:<5} {:>8} {:>9}\n", rank.describe(), rows,
                         "operation", "dtype", "error", "rate"));
  int run = 0;
  int failed = 0;
  for (const Check& check : checks) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
      if (check.fp32_only && dtype != DType::kFloat32) continue;
      Bench bench(backend, rank.communicator(), *cpu, dtype, dtype, rows);
      Bench reference(*cpu, rank.host(), *cpu, DType::kFloat32, dtype, rows);
      CheckResult result;
      try {
        result = run_check(check, bench, reference, dtype, options.repeats);
      } catch (const kernels::NotBuilt& reason) {
        print(job, fmt::format("{:<28} skipped: {}\n", check.name, reason.what()));
        break;
      }
      print(job, fmt::format("{:<28} {:<5} {}\n", check.name, to_string(dtype), result.text));
      ++run;
      failed += result.passed ? 0 : 1;
    }
  }
  if (rank.host().size() == 1) print(job, "Collectives need two ranks or more: run this under mpirun to check them.\n");
  require(failed == 0,
          "{} of {} checks failed on {}. Do not train on it; report the table above with its driver's version", failed,
          run, backend.device().name());
  print(job, fmt::format("All {} checks passed.\n", run));
}

}  // namespace fsdp::trainer
