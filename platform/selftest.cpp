#include "platform/selftest.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <iterator>
#include <limits>

#include "collectives/agreement.h"
#include "collectives/checks.h"
#include "kernels/cpu/backend.h"
#include "kernels/not_built.h"
#include "runtime/check.h"

namespace fsdp {
namespace {

using selftest::Bench;
using selftest::Check;
using selftest::Operation;
using Verdict = SelftestResult::Verdict;

struct Precision {
  DType dtype;
  double tolerance;
};

/// The tolerance of fp32 is what a sum of thousands of terms loses in another order. That of a half type is a few
/// roundings of the largest value.
constexpr std::array<Precision, 3> kPrecisions{
    {{DType::kFloat32, 2e-5}, {DType::kBFloat16, 0x1p-6}, {DType::kFloat16, 0x1p-9}}};

std::vector<Check> all_checks(Communicator& ranks) {
  std::vector<Check> checks = selftest::kernel_checks();
  if (ranks.size() > 1) std::ranges::move(selftest::collective_checks(ranks), std::back_inserter(checks));
  return checks;
}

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

/// Runs both operations once, and returns the worst error of this rank's outputs.
double measure_error(Bench& bench, const Operation& operation, Bench& reference, const Operation& expected) {
  expected.enqueue();
  operation.enqueue();
  double error = 0;
  for (size_t i = 0; i < operation.outputs.size(); ++i) {
    error = std::max(error, relative_error(bench.read(operation.outputs[i]), reference.read(expected.outputs[i])));
  }
  return error;
}

void measure_rate(SelftestResult& result, Device& device, const Operation& operation, int repeats) {
  const auto started = std::chrono::steady_clock::now();
  for (int i = 0; i < repeats; ++i) operation.enqueue();
  device.compute().synchronize();
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count() / repeats;
  result.flops_per_second = operation.flops / seconds;
  if (operation.flops > 0) return;
  for (const auto* tensors : {&operation.inputs, &operation.outputs}) {
    for (const Tensor& tensor : *tensors) result.bytes_per_second += static_cast<double>(tensor.bytes()) / seconds;
  }
}

struct Checker {
  /// `on_host` is the same check for the CPU. Every rank must call this. An operation that a library refuses on some
  /// rank fails its own check, and leaves the ranks ready for the next.
  SelftestResult run(const Check& check, const Check& on_host, Precision precision) const {
    Bench bench(backend, cpu, precision.dtype, precision.dtype, settings.rows, host.rank());
    Bench reference(cpu, cpu, DType::kFloat32, precision.dtype, settings.rows, host.rank());
    SelftestResult result{.operation = std::string(check.name), .dtype = precision.dtype};
    const auto without_error = [&](Verdict verdict, const std::string& reason) {
      return SelftestResult{result.operation, result.dtype, verdict, reason};
    };
    Operation operation;
    std::array<double, 1> error{};
    std::optional<std::string> refusal;
    try {
      operation = check.prepare(bench);
      error[0] = measure_error(bench, operation, reference, on_host.prepare(reference));
    } catch (const kernels::NotBuilt& reason) {
      return without_error(Verdict::kSkipped, reason.what());
    } catch (const Error& failure) {
      refusal = failure.what();
    }
    if (const auto first = first_complaint(host, refusal, check.name)) {
      return without_error(Verdict::kRefused, first->describe());
    }
    host.all_reduce(Tensor::borrow(error), Reduction::kMax, check.name).wait();
    result.error = error[0];
    result.verdict = error[0] <= precision.tolerance ? Verdict::kPassed : Verdict::kWrong;
    host.barrier("timing");
    measure_rate(result, backend.device(), operation, settings.repeats);
    return result;
  }

  Backend& backend;
  Backend& cpu;
  Communicator& host;
  SelftestSettings settings;
};

}  // namespace

std::vector<SelftestResult> run_selftest(Backend& backend, Communicator& ranks, const SelftestSettings& settings,
                                         const std::function<void(const SelftestResult&)>& report) {
  require(settings.rows >= 1 && settings.repeats >= 1, "a self-test needs at least 1 row and 1 repeat, not {} and {}",
          settings.rows, settings.repeats);
  const std::unique_ptr<Backend> cpu = make_cpu_backend(settings.threads);
  const Checker checker{backend, *cpu, ranks.host(), settings};
  const std::vector<Check> checks = all_checks(ranks);
  const std::vector<Check> on_host = all_checks(ranks.host());
  std::vector<SelftestResult> results;
  for (size_t i = 0; i < checks.size(); ++i) {
    for (const Precision& precision : kPrecisions) {
      const SelftestResult& result = results.emplace_back(checker.run(checks[i], on_host[i], precision));
      if (report) report(result);
      if (checks[i].fp32_only || result.verdict == Verdict::kSkipped) break;
    }
  }
  return results;
}

}  // namespace fsdp
