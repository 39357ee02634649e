#include "trainer/plan/search.h"

#include <limits>
#include <map>

#include "fsdp/core/format.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "trainer/adaptation.h"
#include "trainer/plan/report.h"

namespace fsdp::trainer {
namespace {

/// Estimates are too rough to leave an earlier choice for a smaller gain than this.
constexpr double kLeastGain = 1.02;
/// A micro-batch is not worth twice the memory to save less than this.
constexpr double kNegligibleCost = 1.01;

/// The room for offloaded files in a folder, which need not exist yet. A folder that is kept in memory has none.
int64_t disk_room_bytes(Path folder) {
  try {
    if (folder.empty()) folder = std::filesystem::temp_directory_path();
    while (folder.has_relative_path() && !present(folder)) folder = std::filesystem::absolute(folder).parent_path();
    return File::temporary(folder).in_memory() ? 0 : static_cast<int64_t>(std::filesystem::space(folder).available);
  } catch (const std::exception&) {
    return Budget::kUnlimited;  // A run that needs the folder will say what is wrong with it.
  }
}

template <class T>
std::vector<T> given_or(const std::optional<T>& given, std::vector<T> choices) {
  return given ? std::vector{*given} : std::move(choices);
}

/// Whoever quantises a model has paid for its small size with precision, and its gathers are small enough to hide.
bool may_stay_gathered(const PlannedRun& run) { return run.uses_spare_memory() && !is_quantized(run.task.model()); }

/// Each list of choices runs from the fastest to the smallest, so a strategy that saves memory is taken only if it has
/// to be. The search is short because a strategy that is too slow even with its best micro-batch is left at once.
class Search {
 public:
  explicit Search(const PlannedRun& run)
      : run_(run),
        usual_(run.usual_strategy()),
        recomputes_(given_or(run.options.recompute, {false, true})),
        reshards_(given_or(run.options.reshard, may_stay_gathered(run) ? std::vector{false, true} : std::vector{true})),
        prefetches_(given_or(run.options.prefetch, {1, 0})) {}

  MemoryPlan run() {
    if (!run_.uses_spare_memory() && fits(usual_)) return plan_of(usual_);
    if (run_.keeps_micro_batch) search({run_.settings.micro_batch});
    if (!best_) search(list_micro_batches());
    if (!best_) return smallest_.value();
    try_deeper_prefetch();
    return plan_of(*best_);
  }

 private:
  void search(std::vector<int64_t> micro_batches) {
    micro_batches_ = std::move(micro_batches);
    for (const Offload offload : list_offloads()) {
      if (settles(fastest_with(offload))) return;
      if (fits(smallest_with(offload))) search_with(offload);
    }
  }

  void search_with(Offload offload) {
    Strategy strategy = usual_;
    strategy.offload = offload;
    for (const bool recompute : recomputes_) {
      strategy.recompute = recompute;
      for (const bool reshard : reshards_) {
        strategy.reshard = reshard;
        if (try_prefetches(strategy)) break;
      }
    }
  }

  /// Returns true if resharding as well cannot lead to a better plan.
  bool try_prefetches(Strategy strategy) {
    for (const int prefetch : prefetches_) {
      strategy.prefetch = prefetch;
      strategy = with_best_micro_batch(strategy);
      if (settles(strategy)) return prefetch == prefetches_.front();
      try_smaller_micro_batches(strategy);
      // Resharding saves more memory than prefetching takes, so it is tried first.
      if (strategy.reshard != reshards_.back()) break;
    }
    return false;
  }

  /// Bisects for the largest micro-batch that fits, given that the strategy's own does not.
  void try_smaller_micro_batches(Strategy strategy) {
    size_t high = std::ranges::find(micro_batches_, strategy.micro_batch) - micro_batches_.begin();
    const auto at = [&](size_t index) {
      strategy.micro_batch = micro_batches_[index];
      return strategy;
    };
    if (!fits(at(0))) return;
    size_t low = 0;
    while (high - low > 1) {
      const size_t middle = (low + high) / 2;
      (fits(at(middle)) ? low : high) = middle;
    }
    settles(at(low));
  }

  /// Deeper prefetching can only shorten the waits for communication and offload.
  void try_deeper_prefetch() {
    if (run_.options.prefetch || best_->prefetch == 0) return;
    const Breakdown& step = step_of(*best_);
    if (step[Activity::kCommunication] + step.offload() < (kLeastGain - 1) * step.total_seconds) return;
    Strategy deeper = *best_;
    ++deeper.prefetch;
    settles(deeper);
  }

  Strategy fastest_with(Offload offload) {
    return with_best_micro_batch(
        {1, reshards_.front(), prefetches_.front(), recomputes_.front(), offload, usual_.shared_shards});
  }

  Strategy smallest_with(Offload offload) const {
    return {micro_batches_.front(), reshards_.back(), prefetches_.back(),
            recomputes_.back(),     offload,          usual_.shared_shards};
  }

  std::vector<Offload> list_offloads() const {
    if (run_.options.offload) return {*run_.options.offload};
    if (run_.offload_breaks_determinism()) return {Offload::kNone};
    if (run_.on_gpu()) return {Offload::kNone, Offload::kHost, Offload::kDisk};
    return {Offload::kNone, Offload::kDisk};
  }

  /// The sizes ascend. Each fills the rounds of a step as evenly as their number allows.
  std::vector<int64_t> list_micro_batches() const {
    if (run_.options.micro_batch) return {*run_.options.micro_batch};
    const int64_t samples = run_.settings.global_batch;
    const int64_t per_rank = ceil_div(samples, run_.job.ranks.size);
    std::vector<int64_t> sizes;
    // With batch norm the micro-batch shapes the result, which should not change just because there is room.
    const bool may_grow = run_.uses_spare_memory() && !run_.keeps_micro_batch && !run_.task.mixes_samples();
    const int64_t most = may_grow ? per_rank : run_.settings.micro_batch;
    for (int64_t size = 1; size <= most; ++size) {
      if (size != ceil_div(per_rank, ceil_div(per_rank, size)) && size != most) continue;
      try {
        run_.task.check_last_pass(samples, run_.job.ranks.size, size);
        sizes.push_back(size);
      } catch (const Error&) {
        continue;
      }
    }
    return sizes.empty() ? std::vector{run_.settings.micro_batch} : sizes;
  }

  /// Sets the micro-batch that would be best if memory were no object. It halves the largest while that costs next to
  /// nothing, or saves time, as it can when samples of uneven length are padded to the longest of their micro-batch.
  Strategy with_best_micro_batch(Strategy strategy) {
    // Estimates flatter small matmuls, so they are trusted only for micro-batches of some size.
    const int64_t usual = usual_micro_batch(run_.task.objective, *run_.task.training);
    const bool padded = run_.task.training->lengths_vary() && !packs(run_.task.objective, *run_.task.training);
    const int64_t efficient = usual - usual / 4;
    const int64_t ample = 8 * usual;
    strategy.micro_batch = micro_batches_.back();
    double least_seconds = std::numeric_limits<double>::infinity();
    while (strategy.micro_batch > micro_batches_.front()) {
      Strategy halved = strategy;
      halved.micro_batch = *std::ranges::lower_bound(micro_batches_, strategy.micro_batch / 2);
      const int64_t size = halved.micro_batch;
      if (size == strategy.micro_batch || size < (padded ? efficient : ample)) break;
      least_seconds = std::min(least_seconds, step_of(strategy).total_seconds);
      const double cost = step_of(halved).total_seconds / least_seconds;
      if (cost > (size >= ample ? kNegligibleCost : 1 / kLeastGain)) break;
      strategy = halved;
    }
    return strategy;
  }

  /// Dry-runs each strategy once.
  const MemoryPlan& plan_of(const Strategy& strategy) {
    if (const auto known = plans_.find(strategy); known != plans_.end()) return known->second;
    const MemoryPlan& plan = plans_.emplace(strategy, dry_run(run_, strategy)).first->second;
    if (has_room_to_offload(plan) && (!smallest_ || plan.peak_bytes() < smallest_->peak_bytes())) smallest_ = plan;
    return plan;
  }

  /// An offload that the options ask for is checked when the run starts instead.
  bool has_room_to_offload(const MemoryPlan& plan) const {
    if (run_.options.offload || plan.strategy.offload == Offload::kNone) return true;
    if (plan.memory.host.total() > run_.capacity.usable_host_bytes()) return false;
    return plan.strategy.offload != Offload::kDisk ||
           plan.memory.disk.total() <= disk_room_bytes(run_.options.offload_dir) / run_.job.ranks.per_host;
  }

  const Breakdown& step_of(const Strategy& strategy) {
    if (const auto known = steps_.find(strategy); known != steps_.end()) return known->second;
    return steps_.emplace(strategy, estimate_step(run_, strategy).parts).first->second;
  }

  bool fits(const Strategy& strategy) {
    const MemoryPlan& plan = plan_of(strategy);
    return plan.peak_bytes() <= run_.memory_limit() && has_room_to_offload(plan);
  }

  /// Keeps the strategy if it fits and is faster than the best so far. Returns true if slower strategies need not be
  /// tried, because this one fits or is too slow itself.
  bool settles(const Strategy& strategy) {
    if (best_ && step_of(strategy).total_seconds * kLeastGain >= step_of(*best_).total_seconds) return true;
    if (!fits(strategy)) return false;
    best_ = strategy;
    return true;
  }

  const PlannedRun& run_;
  Strategy usual_;
  std::vector<bool> recomputes_, reshards_;
  std::vector<int> prefetches_;
  std::vector<int64_t> micro_batches_;
  std::map<Strategy, MemoryPlan> plans_;
  std::map<Strategy, Breakdown> steps_;
  std::optional<Strategy> best_;
  std::optional<MemoryPlan> smallest_;
};

/// Lists what would make a smaller plan than `smallest`.
std::string list_remedies(const PlannedRun& run, const MemoryPlan& smallest) {
  const TrainOptions& options = run.options;
  const Strategy& strategy = smallest.strategy;
  std::vector<std::string_view> remedies{run.on_gpu()       ? "more GPUs"
                                         : run.has_budget() ? "more ranks"
                                                            : "more machines"};
  if (!options.offload && strategy.offload == Offload::kNone) {
    remedies.emplace_back(run.offload_breaks_determinism() ? "--offload cpu (whose bits differ from a GPU's own)"
                                                           : "an --offload-dir that is on a disk with room");
  }
  const std::string noun = run.task.training->target_noun();
  if (noun == "tokens" || noun == "images")
    remedies.emplace_back(noun == "images" ? "a lower --image-size" : "a lower --seq-len");
  if (run.param_dtype() == DType::kFloat32) remedies.emplace_back("--param-dtype bf16");
  remedies.emplace_back("a smaller model");

  // These name values, since an option that is merely left out comes back from a config file or a resumed run.
  std::vector<std::string_view> given;
  if (options.micro_batch && strategy.micro_batch > 1) given.emplace_back("--micro-batch 1");
  if (!strategy.reshard && options.reshard) given.emplace_back("--no-reshard=false");
  if (strategy.prefetch > 0 && options.prefetch) given.emplace_back("--prefetch 0");
  if (!strategy.recompute && options.recompute) given.emplace_back("--recompute");
  if (strategy.offload != Offload::kDisk && options.offload) given.emplace_back("--offload disk");
  return format_list(remedies) +
         (given.empty() ? ""
                        : fmt::format(". In place of the settings given, {} would save more too", format_list(given)));
}

}  // namespace

MemoryPlan make_plan(const PlannedRun& run) { return Search(run).run(); }

std::string explain_misfit(const PlannedRun& run, const MemoryPlan& smallest) {
  const std::string size = as_size_option(smallest.peak_bytes());
  const std::string needs =
      fmt::format("with {}, for {}", smallest.strategy.describe(), list_parts(smallest.memory.device));
  if (run.has_budget()) {
    return fmt::format(
        "nothing fits in a --memory-budget of {}. The smallest that would do is {}, {}. Give that, or use {}",
        format_bytes(run.memory_limit()), size, needs, list_remedies(run, smallest));
  }
  const bool fits_without_reserve = smallest.peak_bytes() + (1 << 20) <= run.device_bytes();
  return fmt::format(
      "the run does not fit in {}. It needs at least {}, {}. Use {}{}", describe_limit(run),
      format_bytes(smallest.peak_bytes()), needs, list_remedies(run, smallest),
      fits_without_reserve ? fmt::format(". To try with less in reserve, give --memory-budget {}", size) : "");
}

}  // namespace fsdp::trainer
