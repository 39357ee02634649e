#include <algorithm>
#include <deque>

#include "fsdp/tools.h"
#include "kernels/cpu/host_math.h"
#include "runtime/check.h"
#include "sharding/slots.h"
#include "sharding/weight_files.h"
#include "trainer/run_folder.h"
#include "trainer/tools/export_source.h"

namespace fsdp::trainer {
namespace {

namespace fs = std::filesystem;

/// A new or empty folder, whose files are written out of sight and then moved into place. It may be a mount point or
/// the working directory, so it is not itself renamed.
class ExportFolder {
 public:
  explicit ExportFolder(Path path) : path_(std::move(path)), existed_(fs::exists(path_)) {
    make_folder(path_);
    require_free(path_);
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

  static void require_free(const Path& path) {
    if (!fs::is_directory(path)) return;
    for (const auto& entry : fs::directory_iterator(path)) {
      require(entry.path().filename() == kStaging || entry.path().filename() == "lost+found",
              "{} is not empty, and an export replaces nothing. Give a new or an empty folder", path.string());
    }
  }

  Path staging() const { return path_ / kStaging; }

  /// The config goes last, since without it nothing takes the folder for a model or an adapter.
  void commit(const Path& config) const {
    for (const Path& file : std::vector<Path>(fs::directory_iterator(staging()), {})) {
      if (file.filename() != config) fsdp::commit(file, path_ / file.filename());
    }
    if (fs::exists(staging() / config)) fsdp::commit(staging() / config, path_ / config);
  }

 private:
  static constexpr const char* kStaging = ".partial";

  Path path_;
  bool existed_;
};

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

void copy_weights(const Path& source, const Path& folder, const ExportOptions& options) {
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
  WeightsWriter writer(folder, arrays, options);
  for (const SafetensorsReader& reader : readers) {
    for (const auto& entry : reader.tensors()) copy_tensor(reader, entry.second, writer);
  }
  writer.commit();
}

}  // namespace
}  // namespace fsdp::trainer

void fsdp::export_model(const Path& source, const Path& out, const ExportOptions& options, const LogSink& log) {
  trainer::ExportFolder::require_free(out);  // Verifying a checkpoint takes long.
  const auto opened = trainer::ExportSource::open(source);
  const trainer::ExportFolder folder(out);
  models::write_model_files(folder.staging(), trainer::with_stop_tokens(opened.files), options.dtype);
  if (opened.weights) {
    write_weights(*opened.weights, folder.staging(), options);
  } else {
    trainer::copy_weights(opened.path, folder.staging(), options);
  }
  folder.commit(models::kConfigFile);
  opened.report(to_string(options.dtype), out, Logger::to(log, 0));
}

void fsdp::export_adapter(const Path& source, const Path& out, const LogSink& log) {
  trainer::ExportFolder::require_free(out);
  auto found = trainer::ExportSource::locate(source);
  if (const Path finished = trainer::RunFolder::adapter(source);
      !found.adapter && !found.checkpoint && models::Adapter::is_in(finished)) {
    found = trainer::ExportSource::locate(finished);
  }
  require(found.adapter.has_value(), "{} has no adapter. Give a run that trained with --lora, or leave out --adapter",
          source.string());
  const models::Adapter& adapter = found.adapter.value();
  std::map<std::string, Shape> shapes;
  for (const auto& [name, matrix] : adapter.matrices) shapes[name] = matrix.shape;
  const trainer::ExportFolder folder(out);
  models::write_model_files(folder.staging(), models::files_for_adapter(found.files), DType::kFloat32);
  models::write_adapter(folder.staging(), adapter.description, shapes,
                        [&](const std::string& name, const Tensor& to) { adapter.matrices.at(name).read(0, to); });
  folder.commit(models::kAdapterConfigFile);
  found.report("an adapter", out, Logger::to(log, 0));
}
