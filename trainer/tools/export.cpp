#include <algorithm>
#include <deque>

#include "fsdp/tools.h"
#include "hub/kept_files.h"
#include "kernels/cpu/host_math.h"
#include "runtime/check.h"
#include "sharding/slots.h"
#include "sharding/weight_files.h"
#include "trainer/model_card.h"
#include "trainer/run_folder.h"
#include "trainer/run_state.h"
#include "trainer/tools/find_checkpoint.h"

namespace fsdp::trainer {
namespace {

namespace fs = std::filesystem;

/// A new or empty folder, whose files are written out of sight and then moved into place. It may be a mount point or
/// the working directory, so it is not itself renamed.
class ExportFolder {
 public:
  explicit ExportFolder(Path path) : path_(std::move(path)), existed_(fs::exists(path_)) {
    make_folder(path_);
    for (const auto& entry : fs::directory_iterator(path_)) {
      require(entry.path() == staging() || entry.path().filename() == "lost+found",
              "{} is not empty, and an export replaces nothing. Give a new or an empty folder", path_.string());
    }
    fs::remove_all(staging());  // An export that was killed may have left one.
    make_folder(staging());
  }
  ExportFolder(const ExportFolder&) = delete;
  ExportFolder& operator=(const ExportFolder&) = delete;
  ~ExportFolder() {
    std::error_code ignored;
    fs::remove_all(staging(), ignored);
    if (!existed_) fs::remove(path_, ignored);  // Only if it is still empty.
  }

  Path staging() const { return path_ / ".partial"; }

  /// The config goes last, since without it nothing takes the folder for a model.
  void commit() const {
    for (const Path& file : std::vector<Path>(fs::directory_iterator(staging()), {})) {
      if (file.filename() != models::kConfigFile) fsdp::commit(file, path_ / file.filename());
    }
    if (fs::exists(staging() / models::kConfigFile))
      fsdp::commit(staging() / models::kConfigFile, path_ / models::kConfigFile);
  }

 private:
  Path path_;
  bool existed_;
};

/// The model that `given` is, or that of a run which has no checkpoint as recent. A checkpoint is preferred, since it
/// has the fp32 master weights whatever the model's dtype.
std::optional<Path> find_finished_model(const Path& given) {
  if (present(given / kWeightsFile) || present(given / kWeightsIndexFile)) return given;
  if (present(given / models::kConfigFile) && !weight_files_in(given).empty()) return given;
  if (list_model_files(RunFolder::model(given)).empty()) return std::nullopt;
  const RunRecord record = RunRecord::read_or_infer(given);
  const bool lost_best =
      record.recipe && record.recipe->free.contains(kKeepBest) && RunFolder::best(given).steps().empty();
  if (lost_best && record.has_weights(given)) return RunFolder::model(given);
  const std::vector<int64_t> steps = RunFolder::checkpoints(given).steps();
  if (!steps.empty() && (!record.has_weights(given) || steps.back() >= record.finished_step().value_or(0))) {
    return std::nullopt;
  }
  return RunFolder::model(given);
}

/// Copies one stored tensor to `writer`, which takes floating values as fp32.
void copy_tensor(const SafetensorsReader& file, const StoredTensor& tensor, WeightsWriter& writer) {
  Staging stored;
  Staging widened;
  stored.for_each_chunk({.numel = tensor.shape.numel()}, tensor.dtype, [&](int64_t first, const Tensor& values) {
    file.read(tensor.name, first, values);
    if (!is_compute_type(tensor.dtype) || tensor.dtype == DType::kFloat32) return writer.append(tensor.name, values);
    widened.for_each_chunk({.numel = values.numel()}, DType::kFloat32, [&](int64_t /*first*/, const Tensor& floats) {
      kernels::cpu::scale_now({floats.data()}, {values.data(), tensor.dtype}, values.numel());
      writer.append(tensor.name, floats);
    });
  });
}

ModelFiles read_files_beside_weights(const Path& model) {
  ModelFiles files = models::read_kept_files(model);
  for (const auto& [name, bytes] : list_model_files(model)) {
    if (!names_weights(name)) files[name] = File(model / name, File::Mode::kRead).map().text();
  }
  return files;
}

void export_finished_model(const Path& source, const Path& out, const ExportOptions& options, const Logger& log) {
  std::deque<SafetensorsReader> readers;
  std::vector<TensorInfo> arrays;
  for (const Path& path : weight_files_in(source)) {
    const SafetensorsReader& reader = readers.emplace_back(path);
    std::vector<StoredTensor> tensors;
    tensors.reserve(reader.tensors().size());
    for (const auto& entry : reader.tensors()) tensors.push_back(entry.second);
    std::ranges::sort(tensors, {}, &StoredTensor::offset_bytes);
    for (const StoredTensor& tensor : tensors) {
      arrays.push_back({tensor.name, is_compute_type(tensor.dtype) ? DType::kFloat32 : tensor.dtype, tensor.shape});
    }
  }
  require(!readers.empty(), "{} has no weights. fsdp train --resume writes them again", source.string());
  const ModelFiles files = read_files_beside_weights(source);

  const ExportFolder folder(out);
  write_model_files(folder.staging(), with_stop_tokens(files), options.dtype);
  WeightsWriter writer(folder.staging(), arrays, options);
  for (const SafetensorsReader& reader : readers) {
    for (const auto& entry : reader.tensors()) copy_tensor(reader, entry.second, writer);
  }
  writer.commit();
  folder.commit();
  log.info(fmt::format("exported {} as {} to {}", source.string(), options.dtype, out.string()));
}

/// Returns the best step's checkpoint, if `given` is a run whose model that is, or is to be.
std::optional<Path> find_best_step(const Path& given) {
  const CheckpointSeries series = RunFolder::best(given);
  if (series.steps().empty()) return std::nullopt;
  const std::optional<Recipe> recipe = RunRecord::read_or_infer(given).recipe;
  return recipe && recipe->free.contains(kKeepBest) ? std::optional(series.committed(series.steps().back()))
                                                    : std::nullopt;
}

void export_checkpoint(const Path& given, const Path& out, const ExportOptions& options, const Logger& log) {
  const std::optional<Path> best = find_best_step(given);
  const Path source = best ? *best : find_checkpoint(given);
  const ExportFolder folder(out);
  const Checkpoint checkpoint(source);
  ModelFiles files = at_step(RunState::files_in(checkpoint.extra()), checkpoint.step());
  // A finished run's model/ may have been given a chat template, say, which a run without checkpoints would export.
  const std::optional<int64_t> finished = RunRecord::read_or_infer(given).finished_step();
  if (finished && (best || finished == checkpoint.step())) {
    for (auto& [name, contents] : read_files_beside_weights(RunFolder::model(given))) files[name] = std::move(contents);
  }
  write_model_files(folder.staging(), with_stop_tokens(files), options.dtype);
  checkpoint.export_weights(folder.staging(), options);
  folder.commit();

  if (!files.contains(models::kConfigFile))
    log.warn("the checkpoint holds no config.json, so the export has only the weights");
  if (source.parent_path() == RunFolder::diverged(source.parent_path().parent_path()).folder())
    log.warn("the run diverged, and these are its weights before the step that was not finite. Evaluate them first");
  log.info(fmt::format("exported step {} as {} to {}", checkpoint.step(), options.dtype, out.string()));
}

}  // namespace
}  // namespace fsdp::trainer

void fsdp::export_model(const Path& source, const Path& out, const ExportOptions& options, const LogSink& log) {
  if (const std::optional<Path> model = trainer::find_finished_model(source)) {
    trainer::export_finished_model(*model, out, options, Logger::to(log, 0));
  } else {
    trainer::export_checkpoint(source, out, options, Logger::to(log, 0));
  }
}
