#include "trainer/plan/budget.h"

#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "runtime/format.h"
#include "trainer/plan/report.h"

namespace fsdp::trainer {
namespace {

/// Estimates are too rough to leave a plainer strategy for less.
constexpr double kLeastGain = 1.02;

bool faster(const Plan& a, const Plan& b) { return a.step.total_seconds * kLeastGain < b.step.total_seconds; }

/// Whether files there would take as much memory as what they hold. The folder need not exist yet.
bool in_memory(Path folder) {
  while (folder.has_relative_path() && !present(folder)) folder = std::filesystem::absolute(folder).parent_path();
  try {
    return File::temporary(folder).in_memory();
  } catch (const Error&) {
    return false;  // A run that needs the folder will say what is wrong with it.
  }
}

template <class T>
std::vector<T> given_or(const std::optional<T>& given, std::vector<T> choices) {
  return given ? std::vector{*given} : std::move(choices);
}

class Search {
 public:
  explicit Search(const Run& run)
      : run_(run), disk_is_memory_(!run.options.offload && in_memory(run.options.offload_folder)) {}

  Plan run() {
    if (run_.keeps_micro_batch) search({run_.settings.micro_batch});
    if (!best_) search(list_micro_batches());
    if (!best_) refuse();
    return *best_;
  }

 private:
  void search(std::vector<int64_t> micro_batches) {
    micro_batches_ = std::move(micro_batches);
    const StepOptions& options = run_.options;
    std::vector offloads{Offload::kNone};
    if (run_.job.space != Space::kHost) offloads.push_back(Offload::kHost);
    if (!disk_is_memory_) offloads.push_back(Offload::kDisk);

    // Offload and recomputation only ever cost time, so they come last, and not at all if the rest fits as it is.
    Strategy strategy = run_.usual_strategy();
    for (const Offload offload : given_or(options.offload, offloads)) {
      strategy.offload = offload;
      for (const bool recompute : given_or(options.recompute, {false, true})) {
        strategy.recompute = recompute;
        try_gathering(strategy);
        if (best_ && !best_->strategy.recompute && best_->strategy.micro_batch == micro_batches_.back()) return;
      }
    }
  }

  /// Ascending. Each fills the rounds of a step as evenly as their number allows.
  std::vector<int64_t> list_micro_batches() const {
    if (run_.options.micro_batch) return {*run_.options.micro_batch};
    const int64_t samples = run_.settings.global_batch;
    const int64_t per_rank = ceil_div(samples, run_.job.ranks.size);
    std::vector<int64_t> sizes;
    // With batch norm it shapes the result, which should not change just because there is room.
    const int64_t most = run_.keeps_micro_batch || run_.training.mixes_samples() ? run_.settings.micro_batch : per_rank;
    for (int64_t size = 1; size <= most; ++size) {
      if (size != ceil_div(per_rank, ceil_div(per_rank, size)) && size != most) continue;
      try {
        run_.training.check_training_round((samples - 1) % (run_.job.ranks.size * size) + 1);
        sizes.push_back(size);
      } catch (const Error&) {
        continue;
      }
    }
    return sizes.empty() ? std::vector{run_.settings.micro_batch} : sizes;
  }

  void try_gathering(Strategy strategy) {
    for (const bool reshard : given_or(run_.options.reshard, {true, false})) {
      for (const int prefetch : given_or(run_.options.prefetch, {1, 0, 2})) {
        strategy.reshard = reshard;
        strategy.prefetch = prefetch;
        // Keeping units gathered takes more memory than any prefetching.
        if (!try_micro_batches(strategy) && prefetch == 0 && !best_) return;
      }
    }
  }

  /// Finds the largest that fits, unless it cannot be the best. False if none does.
  bool try_micro_batches(Strategy strategy) {
    const auto plan_of = [&](size_t index) {
      strategy.micro_batch = micro_batches_[index];
      return dry_run(run_, strategy);
    };
    size_t high = micro_batches_.size() - 1;
    const Plan largest = plan_of(high);
    if (consider(largest) || (best_ && !faster(largest, *best_))) return true;
    if (high == 0 || !consider(plan_of(0))) return false;
    for (size_t low = 0; high - low > 1;) {
      const size_t middle = (low + high) / 2;
      (consider(plan_of(middle)) ? low : high) = middle;
    }
    return true;
  }

  /// Whether it fits.
  bool consider(const Plan& plan) {
    if (plan.memory.host.total() > run_.host_bytes_per_rank && !run_.options.offload) return false;
    if (!smallest_ || plan.peak_bytes() < smallest_->peak_bytes()) smallest_ = plan;
    if (plan.peak_bytes() > run_.options.memory_budget) return false;
    if (!best_ || faster(plan, *best_)) best_ = plan;
    return true;
  }

  [[noreturn]] void refuse() const {
    const Plan& least = smallest_.value();
    const bool large = least.peak_bytes() >= int64_t{100} << 20;
    fail(
        "nothing fits in a --memory-budget of {}. The smallest that would do is {}{}, with {}, for {}. Give that, or "
        "use "
        "more ranks{}, shorter samples or --param-dtype bf16",
        format_bytes(run_.options.memory_budget), ceil_div(least.peak_bytes(), large ? 1 << 20 : 1 << 10),
        large ? "MiB" : "KiB", least.strategy.describe(), list_parts(least.memory.device),
        disk_is_memory_ ? ", an --offload-dir that is on a disk" : "");
  }

  const Run& run_;
  bool disk_is_memory_;
  std::vector<int64_t> micro_batches_;
  std::optional<Plan> best_, smallest_;
};

}  // namespace

Plan make_plan(const Run& run) {
  return run.options.memory_budget > 0 ? Search(run).run() : dry_run(run, run.usual_strategy());
}

}  // namespace fsdp::trainer
