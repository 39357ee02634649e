#include "trainer/run_folder.h"

#include <algorithm>
#include <array>

#include "runtime/check.h"
#include "runtime/format.h"

namespace fsdp::trainer {

namespace fs = std::filesystem;

bool RunFolder::uses(const Path& run, const Path& path) {
  const auto resolved = [](const Path& each) {
    std::error_code unreadable;
    return fs::weakly_canonical(fs::absolute(each), unreadable);
  };
  const Path inside = resolved(path).lexically_relative(resolved(run));
  if (inside.empty()) return false;
  const std::string first = inside.begin()->string();
  constexpr std::array kOwn{
      ".",     ".exported",     ".lock",      "checkpoints", "diverged", "metrics.jsonl", "metrics.jsonl.old",
      "model", "model.partial", "tensorboard"};
  return std::ranges::find(kOwn, first) != kOwn.end();
}

RunFolder::RunFolder(Path path, Earlier earlier) : path_(std::move(path)), earlier_(earlier) {
  make_folder(path_);
  lock_.emplace(path_ / ".lock", File::Mode::kCreate);
  require(lock_->try_lock(), "another job is writing to {}. Wait for it, or choose another --out", path_.string());
  require(!has_model() ||
              (fs::exists(model() / "config.json") && (fs::exists(metrics_path()) || fs::exists(old_metrics()))),
          "{} is in the way, and is not a model that a run wrote here. Move it, or choose another --out",
          model().string());
  const bool resumable = !checkpoints(path_).steps().empty();
  if (earlier == Earlier::kRefuse) {
    require(!has_model(), "{} holds a finished run. Choose another --out, or add {}--overwrite to replace it",
            path_.string(), resumable ? "--resume to go on with it or " : "");
    require(!resumable,
            "{} holds checkpoints of an unfinished run. Add --resume to go on with it, or --overwrite to remove them",
            path_.string());
  }
  fs::remove_all(partial_model());  // A job that was killed may have left one.
}

void RunFolder::require_room(int64_t model_bytes) const {
  std::error_code unknown;
  const fs::space_info space = fs::space(path_, unknown);
  require(unknown || space.capacity == 0 || space.available >= static_cast<uint64_t>(model_bytes),
          "{} has {} free, and the model will need {}. Free some space, or choose another --out", path_.string(),
          format_bytes(static_cast<int64_t>(space.available)), format_bytes(model_bytes));
}

RunFolder::~RunFolder() {
  std::error_code ignored;
  fs::remove_all(partial_model(), ignored);
}

void RunFolder::record(const StepMetrics& metrics) {
  if (!metrics_) {
    fs::remove(stamp_path());
    if (earlier_ == Earlier::kOverwrite) checkpoints(path_).clear();
    if (metrics.step == 1 && fs::exists(model()) && !fs::exists(old_metrics())) commit(metrics_path(), old_metrics());
    metrics_.emplace(path_, metrics.step - 1);
  }
  metrics_->record(metrics);
}

void RunFolder::sync() const {
  if (metrics_) metrics_->sync();
}

Path RunFolder::begin_model() {
  make_folder(partial_model());
  return partial_model();
}

void RunFolder::commit_model(std::string_view stamp) {
  sync();
  fs::remove(stamp_path());
  commit(partial_model(), model());
  fs::remove(old_metrics());
  write_file(stamp_path(), stamp);
}

bool RunFolder::has_model() const { return present(model()); }

std::string RunFolder::model_stamp() const {
  return has_model() && fs::exists(stamp_path()) ? std::string(File(stamp_path(), File::Mode::kRead).map().text()) : "";
}

}  // namespace fsdp::trainer
