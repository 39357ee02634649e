#include "sharding/weights_writer.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "collectives/agreement.h"
#include "kernels/cpu/host_math.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "sharding/slots.h"

namespace fsdp {
namespace {

/// `halves` come in as `values` rounded to the nearest. Each then moves to the neighbour on its value's other side,
/// with the chance that makes its mean that value. `first` is the index of values[0] in the array that `key` stands
/// for.
void round_stochastically(std::span<const float> values, std::span<uint16_t> halves, DType dtype, uint64_t key,
                          int64_t first) {
  std::vector<float> nearest(values.size()), other(values.size());
  kernels::cpu::scale_now({nearest.data()}, {halves.data(), dtype}, std::ssize(values));
  // In both types, the bits count up with the magnitude.
  std::vector<uint16_t> neighbours(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    neighbours[i] = static_cast<uint16_t>(halves[i] + (std::abs(values[i]) < std::abs(nearest[i]) ? -1 : 1));
  }
  kernels::cpu::scale_now({other.data()}, {neighbours.data(), dtype}, std::ssize(values));
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] == nearest[i] || !std::isfinite(nearest[i]) || !std::isfinite(other[i])) continue;
    const double uniform = static_cast<double>(derive_key(key, static_cast<uint64_t>(first) + i) >> 11) * 0x1p-53;
    if (uniform < (values[i] - nearest[i]) / (other[i] - nearest[i])) halves[i] = neighbours[i];
  }
}

}  // namespace

void round_as_exported(const Tensor& values, DType dtype, const ExportedTensors& exported, const std::string& name,
                       int64_t first) {
  exported.for_each_piece(name, first, values, [dtype](const std::string& tensor, int64_t start, const Tensor& piece) {
    std::vector<uint16_t> halves(piece.numel());
    kernels::cpu::scale_now({halves.data(), dtype}, {piece.data()}, piece.numel());
    round_stochastically(piece.values<float>(), halves, dtype, derive_key(0, tensor), start);
    kernels::cpu::scale_now({piece.data()}, {halves.data(), dtype}, piece.numel());
  });
}

WeightsWriter::WeightsWriter(Path folder, const std::vector<TensorInfo>& arrays, const ExportOptions& options)
    : folder_(std::move(folder)), exported_(arrays), dtype_(options.dtype), rounding_(options.rounding) {
  require(is_compute_type(dtype_), "weights are exported as fp32, bf16 or fp16, not {}", dtype_);
  require(options.max_file_bytes > 0, "an exported file cannot be limited to {} bytes", options.max_file_bytes);
  std::vector<std::vector<TensorInfo>> parts(1);
  int64_t part_bytes = 0;
  for (TensorInfo array : exported_.tensors()) {
    if (array.dtype == DType::kFloat32) array.dtype = dtype_;
    const int64_t bytes = array.shape.numel() * size_of(array.dtype);
    if (part_bytes > 0 && part_bytes + bytes > options.max_file_bytes) {
      parts.emplace_back();
      part_bytes = 0;
    }
    part_bytes += bytes;
    total_bytes_ += bytes;
    file_of_[array.name] = parts.size() - 1;
    parts.back().push_back(std::move(array));
  }
  constexpr size_t kMaxFiles = 900;  // All are open at once.
  require(parts.size() <= kMaxFiles, "the export would have {} files, past the limit of {}. Allow larger ones",
          parts.size(), kMaxFiles);
  for (size_t i = 0; i < parts.size(); ++i) {
    file_names_.push_back(parts.size() == 1 ? kWeightsFile
                                            : fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, parts.size()));
    files_.emplace_back(folder_ / file_names_.back(), std::move(parts[i]), Metadata{{"format", "pt"}});
  }
}

void WeightsWriter::append(const std::string& name, const Tensor& values) {
  int64_t& appended = appended_[name];
  exported_.for_each_piece(name, appended, values, std::bind_front(&WeightsWriter::append_to_tensor, this));
  appended += values.numel();
}

void WeightsWriter::append_to_tensor(const std::string& name, int64_t first, const Tensor& values) {
  SafetensorsWriter& file = files_[file_of_.at(name)];
  if (values.dtype() != DType::kFloat32 || dtype_ == DType::kFloat32) return file.append(name, values);
  const auto overflows = [](float value) { return std::isfinite(value) && std::abs(value) >= 65520; };
  require(dtype_ != DType::kFloat16 || std::ranges::none_of(values.values<float>(), overflows),
          "'{}' has a value that is too large for fp16. Export as bf16 or fp32", name);
  std::array<uint16_t, 1 << 15> halves;
  for (int64_t done = 0; done < values.numel(); done += std::ssize(halves)) {
    const Tensor part = values.flatten().slice(done, std::min(std::ssize(halves), values.numel() - done));
    kernels::cpu::scale_now({halves.data(), dtype_}, {part.data()}, part.numel());
    if (rounding_ == Rounding::kStochastic) {
      round_stochastically(part.values<float>(), halves, dtype_, derive_key(0, name), first + done);
    }
    file.append(name, Tensor::borrow(halves.data(), part.numel(), dtype_));
  }
}

void WeightsWriter::commit() {
  for (SafetensorsWriter& file : files_) file.commit();
  // An earlier export of the other form would be read instead of this one, or with it.
  std::filesystem::remove(folder_ / (files_.size() == 1 ? kWeightsIndexFile : kWeightsFile));
  if (files_.size() == 1) return;
  nlohmann::json index{{"metadata", {{"total_size", total_bytes_}}}};
  for (const auto& [name, file] : file_of_) index["weight_map"][name] = file_names_[file];
  write_file(folder_ / kWeightsIndexFile, index.dump(2) + "\n");
}

void save_weights(Engine& engine, const Path& folder, const ExportOptions& options) {
  save_weights(engine, model_slots(engine), folder, options, {});
}

void save_weights(Engine& engine, const std::vector<Slot>& slots, const Path& folder, const ExportOptions& options,
                  const SlotEditor& editor) {
  engine.require_idle("save weights");
  std::optional<WeightsWriter> writer;
  together(engine.host(), "start to save weights", [&] {
    if (engine.host().rank() != 0) return;
    std::vector<TensorInfo> arrays;
    arrays.reserve(slots.size());
    for (const Slot& slot : slots) arrays.push_back({slot.names.front(), slot.dtype, slot.shape});
    writer.emplace(folder, arrays, options);
  });
  // Rank 0 keeps in step after a failure, so that all hear of it together, and can go on.
  std::exception_ptr failure;
  Staging staging(engine.backend().device());
  for (const Slot& slot : slots) {
    const ChunkVisitor edit = editor ? editor(slot) : ChunkVisitor();
    broadcast_slot(engine, slot, staging, [&](int64_t first, const Tensor& values) {
      if (!writer || failure) return;
      try {
        if (edit) edit(first, values);
        writer->append(slot.names.front(), values);
      } catch (const Error&) {
        failure = std::current_exception();
      }
    });
  }
  together(engine.host(), "weights saved", [&] {
    if (failure) std::rethrow_exception(failure);
    if (writer) writer->commit();
  });
}

}  // namespace fsdp
