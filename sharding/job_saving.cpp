// A job's state in the caller's memory and in files.
#include "collectives/agreement.h"
#include "runtime/check.h"
#include "sharding/job_handle.h"
#include "sharding/state_dict.h"
#include "sharding/weight_files.h"

namespace fsdp {
namespace {

constexpr const char* kExtraName = "caller";

template <class Body>
auto call_with_values(fsdp_job& handle, const Body& body) {
  handle.notify(&JobHooks::before_using_state);
  return handle.call([&](JobState& job) {
    job.require_values();
    return body(job);
  });
}

/// Calls `body` with the engine or with the optimizer.
template <class Body>
auto call_with_part(fsdp_job& handle, StateOf part, const Body& body) {
  return call_with_values(
      handle, [&](JobState& job) { return part == StateOf::kModel ? body(job.engine()) : body(job.optimizer()); });
}

Path agreed_path(JobState& job, const Path& path, std::string_view name) {
  require(!path.empty(), "{} is empty, which this call does not allow", name);
  require_agreement(job.engine().host(), name, path.string());
  return std::filesystem::absolute(path);  // A save outlasts the call, and the program may change its folder.
}

/// Finding none means starting afresh, so a folder that holds something else of use must not pass for an empty one.
std::optional<Checkpoint> open_checkpoint(JobState& job, const Path& folder) {
  const auto has = [&](const Path& name) {
    std::error_code unreadable;
    return job.engine().any_rank(std::filesystem::exists(folder / name, unreadable));
  };
  if (has(kManifestFile)) return Checkpoint(folder, job.engine().host());
  std::optional<Checkpoint> newest = CheckpointSeries(folder).open_newest(job.engine().host(), job.log());
  if (newest) return newest;
  require(!has("checkpoints"), "{} has no checkpoints itself. Give {}", folder.string(),
          (folder / "checkpoints").string());
  require(!has(kWeightsFile) && !has(kWeightsIndexFile),
          "{} holds exported weights, not checkpoints. Use fsdp_import, or import_weights", folder.string());
  return std::nullopt;
}

/// A strict load reports nothing but averages, whose arrays' names start with their own.
void warn_of_averages(const Logger& log, const LoadReport& report) {
  const auto average_of = [](const std::string& array) { return array.substr(0, array.find('/')); };
  if (!report.missing.empty()) {
    log.warn(
        fmt::format("the checkpoint has no Ema named '{}', so that starts afresh", average_of(report.missing.front())));
  }
  if (!report.unexpected.empty()) {
    log.warn(
        fmt::format("the checkpoint has an Ema named '{}', which this job lacks and will not save. To keep it, make "
                    "it before the load",
                    average_of(report.unexpected.front())));
  }
}

/// Files without any arrays would take the place of good ones.
void require_model(JobState& job, std::string_view action) {
  require(!job.engine().parameters().empty() || !job.engine().buffers().empty(),
          "the job has no model to {}. Shard one first", action);
}

}  // namespace

StateDict Job::full_state_dict(StateOf part, GatherTo to) {
  return call_with_part(*handle_, part, [&](auto& owner) { return fsdp::full_state_dict(owner, to); });
}

StateDict Job::sharded_state_dict(StateOf part) const {
  return call_with_part(*handle_, part, [](auto& owner) { return fsdp::sharded_state_dict(owner); });
}

LoadReport Job::load_state_dict(const StateDict& state, StateOf part, Strictness strictness) {
  LoadReport report =
      call_with_part(*handle_, part, [&](auto& owner) { return fsdp::load_state_dict(owner, state, strictness); });
  handle_->notify(&JobHooks::after_setting_state);
  return report;
}

LoadReport Job::scatter_state_dict(const StateDict& state, StateOf part, Strictness strictness) {
  LoadReport report =
      call_with_part(*handle_, part, [&](auto& owner) { return fsdp::scatter_state_dict(owner, state, strictness); });
  handle_->notify(&JobHooks::after_setting_state);
  return report;
}

StateDict Job::full_gradients(GatherTo to) {
  handle_->notify(&JobHooks::before_using_gradients);
  return call_with_values(*handle_, [&](JobState& job) { return fsdp::full_gradients(job.engine(), to); });
}

ShardMetadata Job::shard_metadata() const {
  return handle_->call([](JobState& job) { return fsdp::shard_metadata(job.engine()); });
}

void Job::save(const std::filesystem::path& folder, int64_t step, int64_t keep, std::string_view extra) {
  ExtraState notes;
  handle_->notify(&JobHooks::on_save, notes);
  if (!extra.empty()) notes[kExtraName] = extra;
  call_with_values(*handle_, [&](JobState& job) {
    require(step >= 0, "cannot save step {}. Steps count from 0", step);
    require_model(job, "save");
    const Path path = agreed_path(job, folder, "the folder for checkpoints");
    job.wait_for_save();
    together(job.engine().host(), "look for later steps", [&] {
      const std::vector<int64_t> steps = CheckpointSeries(path).steps();
      if (steps.empty() || steps.back() <= step) return;
      fail("cannot save step {} in {}, which has step {}. Load that, or remove it, or save to another folder", step,
           path.string(), steps.back());
    });
    job.writer(path, keep).save(step, job.find_optimizer(), std::move(notes));
  });
}

void Job::wait_for_save() {
  handle_->call([](JobState& job) {
    job.require_values();
    job.wait_for_save();
  });
}

std::optional<Job::Saved> Job::load(const std::filesystem::path& folder) {
  ExtraState notes;
  const auto step = call_with_values(*handle_, [&](JobState& job) -> std::optional<int64_t> {
    job.engine().require_idle("load a checkpoint");
    job.wait_for_save();
    const auto checkpoint = open_checkpoint(job, agreed_path(job, folder, "the folder of checkpoints"));
    if (checkpoint) warn_of_averages(job.log(), checkpoint->load(job.engine(), job.find_optimizer()));
    job.freeze_groups();  // Also without a checkpoint, so that a wrong order shows in the first run.
    if (!checkpoint) return std::nullopt;
    notes = checkpoint->extra();
    return checkpoint->step();
  });
  if (!step) return std::nullopt;
  handle_->notify(&JobHooks::after_setting_state);
  handle_->notify(&JobHooks::on_load, notes);
  return Saved{*step, notes[kExtraName]};
}

void export_with(Job& job, const Path& folder, DType dtype, const std::function<void(Engine&, const Path&)>& write) {
  call_with_values(*job.handle(), [&](JobState& state) {
    require(is_compute_type(dtype), "weights cannot be exported as {}. Give fp32, bf16 or fp16", dtype);
    require_model(state, "export");
    const Path path = agreed_path(state, folder, "the folder to export to");
    together(state.engine().host(), "make a folder", [&] {
      if (job.rank() == 0) make_folder(path);
    });
    write(state.engine(), path);
  });
}

void Job::export_weights(const std::filesystem::path& folder, const ExportOptions& options) {
  export_with(*this, folder, options.dtype,
              [&](Engine& engine, const Path& path) { save_weights(engine, path, options); });
}

}  // namespace fsdp
