#include "trainer/run_folder.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "fsdp/core/format.h"
#include "hub/adapter.h"
#include "hub/kept_files.h"
#include "runtime/check.h"
#include "trainer/machine.h"

namespace fsdp::trainer {

namespace fs = std::filesystem;

namespace {

Path resolve_path(const Path& path) {
  std::error_code unreadable;
  return fs::weakly_canonical(fs::absolute(path), unreadable);
}

void require_outside_checkpoints(const Path& out) {
  for (Path folder = resolve_path(out); folder.has_relative_path(); folder = folder.parent_path()) {
    require(!present(folder / kManifestFile) || !present(folder / part_name(0)),
            "--out {} is within the checkpoint {}, which its run may remove. Choose another --out", out.string(),
            folder.string());
  }
}

/// Where the file system cannot set room aside, as on NFS 3, the C library writes every block instead. For a large
/// model that takes longer than the other ranks wait.
bool can_set_room_aside(const Path& file) {
  const int descriptor = open(file.c_str(), O_WRONLY | O_CLOEXEC);
  const bool unsupported = fallocate(descriptor, FALLOC_FL_KEEP_SIZE, 0, 1) != 0 && errno == EOPNOTSUPP;
  close(descriptor);
  return !unsupported;
}

bool holds_weights(const Path& folder) {
  return std::ranges::any_of(list_model_files(folder), [](const auto& file) { return names_weights(file.first); });
}

[[noreturn]] void refuse_stranger(const Path& path, std::string_view what = "something") {
  fail("{} is in the way, and is not {} that a run wrote here. Move it, or choose another --out", path.string(), what);
}

}  // namespace

bool RunFolder::uses(const Path& run, const Path& path) {
  const Path inside = resolve_path(path).lexically_relative(resolve_path(run));
  if (inside.empty()) return false;
  const std::string first = inside.begin()->string();
  constexpr std::array kOwn{".",
                            ".lock",
                            RunRecord::kFile,
                            RunRecord::kDraft,
                            "checkpoints",
                            "checkpoints.new",
                            "checkpoints.best",
                            "diverged",
                            "model",
                            "model.partial",
                            "metrics.jsonl",
                            "metrics.jsonl.old",
                            "tensorboard",
                            RunRecord::kAdapter};
  return std::ranges::find(kOwn, first) != kOwn.end();
}

RunFolder::RunFolder(Path path, Earlier earlier, Logger log) : path_(std::move(path)), log_(std::move(log)) {
  require_outside_checkpoints(path_);
  make_folder(path_);
  const Path lock = path_ / ".lock";
  lock_.emplace(lock, present(lock) ? File::Mode::kUpdate : File::Mode::kCreate);
  require(lock_->try_lock(), "another job is writing to {}. Wait for it, or choose another --out", path_.string());
  record_ = RunRecord::read_or_infer(path_);
  if (!present(path_ / RunRecord::kFile)) refuse_strangers();
  finish_changes();

  const bool resumable = !checkpoints(path_).steps().empty();
  if (earlier == Earlier::kRefuse) {
    require(!has_model(), "{} holds a finished run. Choose another --out, or add {}--overwrite to replace it",
            path_.string(), resumable ? "--resume to go on with it or " : "");
    require(!resumable,
            "{} holds checkpoints of an unfinished run. Add --resume to go on with it, or --overwrite to remove them",
            path_.string());
  }
  overwrites_ = earlier == Earlier::kOverwrite && (resumable || has_model());
  if (earlier == Earlier::kResume && record_.overwriting) restore_metrics();
  // A job that was killed may have left these.
  fs::remove_all(partial_model());
  incoming(path_).clear();
  std::error_code not_empty;
  fs::remove(incoming(path_).folder(), not_empty);
}

RunFolder::~RunFolder() {
  std::error_code ignored;
  if (!record_.installs_model) fs::remove_all(partial_model(), ignored);
}

/// A folder without a record may still hold a run, so what has one of a run's names is judged by its contents.
void RunFolder::refuse_strangers() const {
  const bool holds_run = holds_run_metrics(metrics_path()) || holds_run_metrics(old_metrics());
  // Whatever is given such a folder later would take the model at its top, and not the one that was trained.
  require(holds_run || !present(path_ / models::kConfigFile) || !holds_weights(path_),
          "--out {} is a model's folder, and a run's folder has its model in model/. Choose another --out",
          path_.string());
  require(!models::Adapter::is_in(path_),
          "--out {} is an adapter's folder, and a run's folder has its adapter in adapter/. Choose another --out",
          path_.string());
  for (const Path& lines : {metrics_path(), old_metrics()}) {
    if (!present(lines) || holds_run_metrics(lines)) continue;
    if (!fs::is_regular_file(lines) || !fs::is_empty(lines)) refuse_stranger(lines);
  }
  if (!holds_run && present(model() / models::kConfigFile)) refuse_stranger(model(), "a model");
  if (!holds_run && present(partial_model())) refuse_stranger(partial_model());
  if (present(incoming(path_).folder())) refuse_stranger(incoming(path_).folder());
  for (const CheckpointSeries& series : {checkpoints(path_), diverged(path_), best(path_)}) {
    if (present(series.folder()) && fs::is_regular_file(series.folder())) refuse_stranger(series.folder());
    if (holds_run) continue;
    for (const int64_t step : series.steps()) {
      if (!present(series.committed(step) / part_name(0))) refuse_stranger(series.committed(step), "a checkpoint");
    }
    std::error_code absent;
    for (const auto& entry : fs::directory_iterator(series.folder(), absent)) {
      for (const char* scratch : {"saving-[0-9]*", "removing-[0-9]*"}) {
        if (fnmatch(scratch, entry.path().filename().c_str(), 0) == 0) refuse_stranger(entry.path());
      }
    }
  }
}

bool RunFolder::has_model() const {
  return std::ranges::any_of(record_.model_files, [&](const auto& file) { return present(place(file.first)); });
}

bool RunFolder::user_provides(const std::string& name) const {
  return models::is_kept_file(Path(name).filename()) && present(place(name)) &&
         (!record_.model_files.contains(name) || record_.was_edited(path_, name));
}

bool RunFolder::has_any_weights() const { return holds_weights(model()); }

void RunFolder::check_model_names(const ModelFiles& files) const {
  const auto require_folder = [](const Path& path) {
    if (present(path) && !fs::is_directory(fs::symlink_status(path))) refuse_stranger(path, "a folder");
  };
  require_folder(model());
  if (files.contains(Path(RunRecord::kAdapter) / models::kAdapterConfigFile)) require_folder(adapter(path_));
  const auto require_own = [&](const std::string& name) {
    if (present(place(name)) && !record_.model_files.contains(name)) refuse_stranger(place(name), "a file");
  };
  for (const auto& file : files) {
    if (!user_provides(file.first)) require_own(file.first);
  }
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(model(), absent)) {
    if (const std::string name = entry.path().filename(); names_weights(name)) require_own(name);
  }
  if (overwrites_) return;
  for (const auto& [name, bytes] : record_.model_files) {
    require(user_provides(name) || !record_.was_edited(path_, name),
            "{} has been changed since the run wrote it, and the run would replace it. Move it away, or remove it",
            place(name).string());
  }
}

std::optional<int64_t> RunFolder::free_bytes() const {
  std::error_code unknown;
  const fs::space_info space = fs::space(path_, unknown);
  if (unknown || space.capacity == 0) return std::nullopt;
  return static_cast<int64_t>(space.available);
}

void RunFolder::claim_room(int64_t model_bytes, int64_t max_file_bytes) {
  const std::optional<int64_t> room = free_bytes();
  require(!room || *room >= model_bytes,
          "{} has {} free, and the model will need {}. Free some space, or choose another --out", path_.string(),
          format_bytes(room.value_or(0)), format_bytes(model_bytes));
  if (!can_set_room_aside(lock_->path())) return;
  // A file system may limit the size of a file, so a model that is split is claimed in pieces too.
  constexpr int64_t kMostClaims = 256;
  const int64_t piece_bytes = std::max(max_file_bytes, model_bytes / kMostClaims);
  try {
    for (int64_t left = model_bytes; left > 0; left -= piece_bytes) {
      claims_.emplace_back(File::temporary(path_)).reserve(std::min(left, piece_bytes));
    }
  } catch (const Error& error) {
    fail("there is no room for the model's {}: {}", format_bytes(model_bytes), error.what());
  }
}

void RunFolder::claim_spare_room(int64_t checkpoint_bytes) {
  constexpr int64_t kMemoryShare = 8;  // On a file system in memory, the room would be taken from training.
  if (claims_.empty() || (lock_->in_memory() && checkpoint_bytes > available_memory_bytes() / kMemoryShare)) return;
  try {
    spare_claim_.emplace(File::temporary(path_)).reserve(checkpoint_bytes);
  } catch (const Error&) {
    spare_claim_.reset();
  }
}

void RunFolder::release_spare_room(bool anyway) {
  if (spare_claim_ && (anyway || free_bytes().value_or(0) < spare_claim_->size())) spare_claim_.reset();
}

void RunFolder::store(RunRecord record) {
  const bool first = !present(path_ / RunRecord::kFile);
  const bool stamped = record_.finished_step().has_value();
  record.write(path_);
  record_ = std::move(record);
  if (first && stamped) fs::remove(path_ / ".exported");  // The record has taken its place.
}

void RunFolder::begin(Recipe recipe, int64_t steps_done) {
  recipe_ = std::move(recipe);
  if (overwrites_) {
    if (!record_.overwriting) fs::remove(old_metrics());
    RunRecord record = record_;
    record.overwriting = true;
    store(std::move(record));
    if (present(metrics_path()) && !present(old_metrics())) commit(metrics_path(), old_metrics());
  } else {
    forget_best_after(steps_done);
    store(taken_over());
  }
  metrics_.emplace(path_, steps_done);
}

/// The earlier run goes on after all, so what the job that would have overwritten it has logged is dropped.
void RunFolder::restore_metrics() {
  if (present(old_metrics())) {
    EventFile::drop_after(path_ / "tensorboard", 0);
    commit(old_metrics(), metrics_path());
  }
  RunRecord record = record_;
  record.overwriting = false;
  store(std::move(record));
}

void RunFolder::try_metrics(const std::function<void()>& write) {
  try {
    write();
  } catch (const Error& error) {
    if (!metrics_failed_) log_.warn(fmt::format("{}. Training goes on, but its metrics may lack steps", error.what()));
    metrics_failed_ = true;
  }
}

void RunFolder::add_metrics(const StepMetrics& metrics) {
  try_metrics([&] { metrics_->record(metrics); });
}

void RunFolder::sync() {
  try_metrics([&] { metrics_->sync(); });
}

RunRecord RunFolder::taken_over() const {
  RunRecord record = record_;
  record.recipe = recipe_;
  record.model_stamp.clear();
  record.overwriting = false;
  if (overwrites_) {
    record.stale_steps = checkpoints(path_).steps();
    std::erase_if(record.model_files, [&](const auto& file) { return user_provides(file.first); });
    record.model_contents.clear();  // The rest of the earlier model is to be replaced, edits and all.
  }
  return record;
}

/// A step that a kill has undone is no part of the run, and nor is any of a run that is replaced.
void RunFolder::forget_best_after(int64_t last_step) const {
  for (const int64_t step : best(path_).steps()) {
    if (step > last_step) best(path_).remove(step);
  }
}

void RunFolder::commit_incoming() {
  forget_best_after(0);
  RunRecord record = taken_over();
  record.installs_checkpoint = true;
  store(std::move(record));
  overwrites_ = false;
  finish_changes();
}

Path RunFolder::begin_model() {
  claims_.clear();
  spare_claim_.reset();
  make_folder(partial_model());
  return partial_model();
}

void RunFolder::commit_model(const std::string& stamp) {
  sync();
  if (overwrites_) forget_best_after(0);
  RunRecord record = taken_over();
  record.model_files.clear();
  record.model_contents.clear();
  for (const auto& entry : fs::recursive_directory_iterator(partial_model())) {
    if (!entry.is_regular_file()) continue;
    const std::string name = entry.path().lexically_relative(partial_model());
    if (user_provides(name)) continue;
    record.model_files[name] = static_cast<int64_t>(entry.file_size());
    record.model_contents[name] = identify_contents(entry.path());
  }
  for (const auto& [name, bytes] : record_.model_files) {
    if (!record.model_files.contains(name) && !user_provides(name)) record.stale_model_files.push_back(name);
  }
  record.model_stamp = stamp;
  record.installs_model = true;
  store(std::move(record));
  overwrites_ = false;
  finish_changes();
}

void RunFolder::finish_changes() {
  if (record_.installs_model) {
    install_model();
    fs::remove(old_metrics());
  }
  const CheckpointSeries series = checkpoints(path_);
  const auto holds = [&](int64_t step) { return std::ranges::binary_search(series.steps(), step); };
  if (record_.installs_model || !record_.stale_steps.empty()) {
    for (const int64_t step : record_.stale_steps) {
      if (holds(step)) series.remove(step);
    }
    RunRecord record = record_;
    record.installs_model = false;
    record.stale_model_files.clear();
    record.stale_steps.clear();
    store(std::move(record));
  }
  if (!record_.installs_checkpoint) return;
  make_folder(series.folder());
  for (const int64_t step : incoming(path_).steps()) {
    if (!holds(step)) series.adopt(incoming(path_).committed(step), step);
  }
  RunRecord record = record_;
  record.installs_checkpoint = false;
  store(std::move(record));
  std::error_code not_empty;
  fs::remove(incoming(path_).folder(), not_empty);
}

/// Without its config nothing takes a folder for a model or an adapter, so that goes first and comes back last.
void RunFolder::install_model() const {
  if (!present(partial_model())) return;
  const auto install = [&](const Path& name) {
    if (!present(partial_model() / name)) return;
    make_folder(place(name).parent_path());
    fs::remove(place(name));  // An exchange would put the old file where a kill makes it pass for the new one.
    commit(partial_model() / name, place(name));
  };
  const Path config = models::kConfigFile, adapter_config = Path(RunRecord::kAdapter) / models::kAdapterConfigFile;
  const auto install_part = [&](const Path& last) {
    for (const auto& [name, bytes] : record_.model_files) {
      if (name != last && name.starts_with(last.parent_path().string())) install(name);
    }
    install(last);
  };
  for (const Path& name : {config, adapter_config}) {
    if (present(partial_model() / name)) fs::remove(place(name));
  }
  for (const std::string& name : record_.stale_model_files) fs::remove(place(name));
  install_part(adapter_config);
  fs::remove_all(partial_model() / RunRecord::kAdapter);
  std::error_code not_empty;
  if (std::ranges::count(record_.stale_model_files, adapter_config.string()) > 0) fs::remove(adapter(path_), not_empty);
  if (!present(model())) return commit(partial_model(), model());
  install_part(config);
  fs::remove_all(partial_model());
}

void RunFolder::restore_model_files(ModelFiles files, DType dtype) const {
  std::erase_if(files, [&](const auto& file) {
    return !record_.model_files.contains(file.first) || present(model() / file.first) ||
           models::is_kept_file(file.first);
  });
  write_model_files(model(), files, dtype);
}

}  // namespace fsdp::trainer
