#include "trainer/run_writer.h"

#include <algorithm>

#include "collectives/agreement.h"
#include "fsdp/core/format.h"
#include "hub/merge.h"
#include "nn/lora.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "sharding/checkpoint/shared_folder.h"
#include "sharding/slots.h"
#include "trainer/machine.h"
#include "trainer/model_card.h"

namespace fsdp::trainer {
namespace {

constexpr double kDefaultSaveSeconds = 30 * 60;

/// Returns what files with these arrays take on a disk, with floating values as `dtype`, beside the model's `files`.
int64_t bytes_on_disk(const std::vector<Slot>& slots, DType dtype, const models::ModelFiles& files) {
  constexpr int64_t kEntryBytes = 512;      // An array is listed in a header, and in a manifest or an index.
  constexpr int64_t kBlockBytes = 4 << 10;  // A file takes whole blocks.
  int64_t bytes = 4 * kBlockBytes;          // The run's record is written again too.
  for (const Slot& slot : slots) {
    bytes += slot.shape.numel() * size_of(slot.dtype == DType::kFloat32 ? dtype : slot.dtype) + kEntryBytes;
  }
  for (const auto& [name, contents] : files) bytes += round_up(std::ssize(contents), kBlockBytes);
  return bytes;
}

}  // namespace

std::string model_stamp(int64_t steps, const TrainOptions& options) {
  const ExportOptions& exported = options.exported;
  return fmt::format("step {}, {}, files of {} bytes{}{}\n", steps, exported.dtype, exported.max_file_bytes,
                     exported.rounding == Rounding::kNearest ? ", rounded to the nearest" : "",
                     options.keep_best ? ", from the best step" : "");
}

RunWriter::RunWriter(JobState& job, const TrainOptions& options)
    : job_(job),
      options_(options),
      series_(RunFolder::checkpoints(options.out)),
      save_interval_(options.save_interval.value_or(kDefaultSaveSeconds)) {}

void RunWriter::claim_folder() {
  using enum RunFolder::Earlier;
  if (job_.host().rank() == 0) {
    folder_.emplace(options_.out, options_.resume ? kResume : options_.overwrite ? kOverwrite : kRefuse, job_.log());
  }
  job_.host().barrier("--out is locked");
  const std::optional<int> outsider = first_rank_outside(options_.out, job_.host());
  if (!outsider) return;
  const std::string problem = fmt::format(
      "rank {} does not see what rank 0 writes to {}, so no checkpoint can be saved", *outsider, options_.out.string());
  require(options_.save_every == 0 && !options_.stop_after && !options_.resume && !options_.keep_best &&
              options_.save_interval.value_or(0) == 0,
          "{}. Choose an --out on a file system that all ranks share", problem);
  save_interval_ = 0;
  job_.log().warn(problem + ", by the clock or on a signal. Rank 0 will still write the model");
}

std::optional<Checkpoint> RunWriter::open_newest_checkpoint() { return series_.open_newest(job_.host(), job_.log()); }

void RunWriter::begin(Run run) {
  run_ = std::move(run);
  saved_step_ = run_.steps_done;
  if (folder_) claim_room();
  overwrites_ = job_.engine().any_rank(folder_ && folder_->overwrites());
  if (folder_) folder_->begin(run_.recipe, run_.steps_done);
  if (options_.keep_best && run_.steps_done > 0) find_earlier_best();
  last_save_ = Clock::now();
}

bool RunWriter::saves_last_step() const {
  return options_.save_every > 0 || options_.stop_after == last_step(options_, run_.steps) || options_.resume ||
         options_.keep_best || saved_step_ > 0;
}

/// Returns the most checkpoints, beyond those on the disk now, that the options will have there at once.
int64_t RunWriter::planned_checkpoints() const {
  const int64_t last = last_step(options_, run_.steps);
  if (run_.steps_done >= last || !saves_last_step()) return 0;
  const int64_t every = options_.save_every;
  // --keep-best saves once with its first best step.
  const int64_t saves = (options_.keep_best ? 2 : 1) + (every > 0 ? (last - 1) / every - run_.steps_done / every : 0);
  // The oldest goes only after the newest is committed.
  return run_.keep == 0 ? saves : std::clamp<int64_t>(run_.keep + 1 - std::ssize(series_.steps()), 1, saves);
}

/// Returns all but the weights, named as RunRecord::place takes them. The adapter's own two are yet to be filled.
ModelFiles RunWriter::files_to_write(int64_t step) const {
  ModelFiles files = at_step(run_.state.files, step);
  if (!run_.state.adapter) return files;
  ModelFiles beside = models::files_for_adapter(files);
  beside.insert({{models::kAdapterConfigFile, ""}, {models::kAdapterWeightsFile, ""}});
  for (auto& [name, contents] : beside) files[Path(RunRecord::kAdapter) / name] = std::move(contents);
  return files;
}

void RunWriter::claim_room() {
  const ModelFiles& files = run_.state.files;
  const ModelFiles all_files = files_to_write(run_.steps);
  folder_->check_model_names(all_files);
  std::vector<Slot> slots = model_slots(job_.engine());
  std::vector<TensorInfo> arrays;
  arrays.reserve(slots.size());
  for (const Slot& slot : slots) arrays.push_back({slot.names.front(), slot.dtype, slot.shape});
  // A writer opens all of its files at once, so one that writes nothing meets every limit on their number.
  std::ignore = WeightsWriter(folder_->begin_model(), arrays, options_.exported);
  int64_t model_bytes = bytes_on_disk(slots, options_.exported.dtype, all_files);
  for (const nn::Linear* layer : nn::adapted_layers(*run_.model)) {  // They are counted above, but are always fp32.
    model_bytes += layer->adapter()->options.rank * (layer->inputs() + layer->outputs()) *
                   (size_of(DType::kFloat32) - size_of(options_.exported.dtype));
  }
  folder_->claim_room(model_bytes, options_.exported.max_file_bytes);

  SavedModel saved = saved_model_slots(job_.engine());
  slots = std::move(saved.arrays);
  slots.insert(slots.end(), saved.fingerprints.begin(), saved.fingerprints.end());
  // The best steps so far and as of the newest checkpoint stay until a better one is committed.
  const int64_t best_bytes = options_.keep_best ? 3 * bytes_on_disk(slots, DType::kFloat32, files) : 0;
  for (Slot& slot : optimizer_slots(job_.optimizer())) slots.push_back(std::move(slot));
  const int64_t checkpoint_bytes = bytes_on_disk(slots, DType::kFloat32, files);
  const std::optional<int64_t> room = folder_->free_bytes();
  if (!room) return;
  const int64_t count = planned_checkpoints();
  require((*room - best_bytes) / checkpoint_bytes >= count,
          "{} has {} free beside the model's {}, and the run will need {} of {} each{}. Free some space, choose "
          "another --out{}",
          options_.out.string(), format_bytes(*room), format_bytes(model_bytes), counted(count, "more checkpoint"),
          format_bytes(checkpoint_bytes),
          best_bytes > 0 ? fmt::format(", and {} for --keep-best", format_bytes(best_bytes)) : "",
          count > 2 ? ", or give a lower --keep" : "");
  if (*room >= checkpoint_bytes) return folder_->claim_spare_room(checkpoint_bytes);
  if (run_.steps_done == run_.steps) return;
  job_.log().warn(fmt::format(
      "{} has room for the model, but not for a checkpoint of {}, so the run cannot be saved if it is stopped",
      options_.out.string(), format_bytes(checkpoint_bytes)));
}

void RunWriter::add_metrics(const StepMetrics& metrics) {
  if (folder_) folder_->add_metrics(metrics);
}

bool RunWriter::save_is_overdue() const {
  return save_interval_ > 0 && std::chrono::duration<double>(Clock::now() - last_save_).count() >= save_interval_;
}

/// Runs part of a save. Its failure is a warning, because training can go on and the model has its own room.
void RunWriter::survive(const std::function<void()>& part_of_save) {
  try {
    part_of_save();
  } catch (const PeerError&) {
    throw;
  } catch (const Error& error) {
    save_failure_ = error.what();
    job_.log().warn(*save_failure_);
  }
}

void RunWriter::poll() {
  if (writer_) survive([&] { writer_->throw_if_failed(); });
}

/// Afterwards all ranks have the same save_failure_.
void RunWriter::finish_save() {
  if (writer_) survive([&] { writer_->wait(); });
}

void RunWriter::start_save(const CheckpointSeries& series, int64_t step, const Position& position, bool ending,
                           std::optional<double> best_loss) {
  finish_save();
  // A quota does not show in the free space, so a job's last save and one after a failure always get the spare room.
  if (folder_) folder_->release_spare_room(ending || save_failure_);
  save_failure_.reset();
  if (!writer_ || writer_folder_ != series.folder()) {
    CheckpointOptions options{.keep = best_loss ? 0 : run_.keep, .log = job_.log()};
    if (job_.engine_options().offload.to != Offload::kDisk) {
      // The pools may not yet have taken all that they will.
      const int64_t unplanned = job_.device().budget().limit() - run_.planned_bytes;
      options.snapshot_limit_bytes = std::min(available_memory_bytes() / 2 / job_.topology().local_size,
                                              job_.device().space() == Space::kHost ? unplanned : Budget::kUnlimited);
    }
    writer_.emplace(job_.engine(), series, options);
    writer_folder_ = series.folder();
  }
  run_.state.position = position;
  if (folder_) folder_->sync();
  ExtraState extra = folder_ ? run_.state.to_extra() : ExtraState();
  if (best_loss) extra[kBestLoss] = fmt::format("{}", *best_loss);
  writer_->save(step, best_loss ? nullptr : &job_.optimizer(), std::move(extra));
}

void RunWriter::save(int64_t step, const Position& position, bool ending) {
  start_save(overwrites_ ? RunFolder::incoming(options_.out) : series_, step, position, ending);
  saved_step_ = step;
  if (overwrites_) {
    finish_save();
    if (!save_failure_) survive([&] { on_folder("the earlier run is replaced", [&] { folder_->commit_incoming(); }); });
    overwrites_ = job_.engine().any_rank(folder_ && folder_->overwrites());
  }
  last_save_ = Clock::now();
}

void RunWriter::require_saved() {
  finish_save();
  require(!save_failure_, "{}", save_failure_.value_or(""));
}

void RunWriter::save_and_fail(int64_t step, const Position& position, const Error& error) {
  finish_save();
  if (saved_step_ != step || save_failure_) {
    save(step, position, true);
    finish_save();
  }
  require(!save_failure_, "{}. Also, {}", error.what(), save_failure_.value_or(""));
  fail("{}. Step {} is saved, so add --resume to go on", error.what(), step);
}

void RunWriter::save_diverged(int64_t step, const Position& position, const Diverged& error) {
  const CheckpointSeries aside = RunFolder::diverged(options_.out);
  start_save(aside, step, position, true);
  finish_save();
  if (save_failure_) throw Diverged(fmt::format("{}. Also, {}", error.what(), *save_failure_));
  on_folder("earlier divergences are removed", [&] {
    for (const int64_t earlier : aside.steps()) {
      if (earlier != step) aside.remove(earlier);
    }
  });
  throw Diverged(
      fmt::format("{}. The weights after the last update are in {}", error.what(), aside.committed(step).string()));
}

void RunWriter::export_model(const Position& position) {
  finish_save();
  const bool went_back = restore_best();
  try {
    Path partial;
    on_folder("the model is begun", [&] {
      const ModelFiles files = files_to_write(went_back ? best_->step : run_.steps);
      folder_->check_model_names(files);
      partial = folder_->begin_model();
      models::write_model_files(partial, files, options_.exported.dtype);
    });
    models::save_merged_weights(*run_.model, job_.engine(), partial, options_.exported);
    if (job_.engine().any_rank(run_.state.adapter.has_value())) {
      models::save_adapter_weights(*run_.model, job_.engine(), partial / RunRecord::kAdapter,
                                   run_.state.adapter.value_or(models::AdapterDescription()));
    }
  } catch (const PeerError&) {
    throw;
  } catch (const Error& error) {
    if (went_back)
      fail("{}. The best step's weights are saved, so fsdp export {} can write them", error.what(),
           options_.out.string());
    save_and_fail(run_.steps, position, error);
  }
  on_folder("the model is committed", [&] { folder_->commit_model(model_stamp(run_.steps, options_)); });
}

/// Runs `action` on the rank that holds the folder. If it fails, all ranks throw.
void RunWriter::on_folder(std::string_view label, const std::function<void()>& action) {
  together(job_.host(), label, [&] {
    if (folder_) action();
  });
}

}  // namespace fsdp::trainer
