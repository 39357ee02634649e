#include "sharding/expert_tensors.h"

#include <algorithm>

#include "runtime/check.h"

namespace fsdp {
namespace {

constexpr std::string_view kGateUp = "gate_up_proj";
constexpr std::string_view kDown = "down_proj";

/// Returns `name` without `end`, provided that it is left with the path of a module named "experts", and a dot.
std::optional<std::string> experts_path(std::string_view name, std::string_view end) {
  if (!name.ends_with(end)) return std::nullopt;
  name.remove_suffix(end.size());
  return name == "experts." || name.ends_with(".experts.") ? std::optional(std::string(name)) : std::nullopt;
}

}  // namespace

std::optional<std::string> expert_tensor_name(std::string_view stacked, int64_t index) {
  if (const auto path = experts_path(stacked, kGateUp)) {
    return fmt::format("{}{}.{}_proj.weight", *path, index / 2, index % 2 == 0 ? "gate" : "up");
  }
  if (const auto path = experts_path(stacked, kDown)) return fmt::format("{}{}.down_proj.weight", *path, index);
  return std::nullopt;
}

std::optional<std::string> stacked_name_of(std::string_view tensor) {
  using Ends = std::pair<std::string_view, std::string_view>;
  for (const auto& [end, stacked] :
       {Ends{".gate_proj.weight", kGateUp}, Ends{".up_proj.weight", kGateUp}, Ends{".down_proj.weight", kDown}}) {
    if (!tensor.ends_with(end)) continue;
    const std::string_view expert = tensor.substr(0, tensor.size() - end.size());
    const std::string_view number = expert.substr(expert.find_last_not_of("0123456789") + 1);
    if (const auto path = experts_path(expert, number); path && !number.empty()) return *path + std::string(stacked);
  }
  return std::nullopt;
}

std::vector<TensorInfo> expert_tensors(const TensorInfo& array) {
  const Shape& shape = array.shape;
  const int64_t per_expert = array.name.ends_with(kGateUp) ? 2 : 1;
  std::vector<TensorInfo> tensors;
  if (!expert_tensor_name(array.name, 0) || shape.dims() != 3 || shape.numel() == 0 || shape[1] % per_expert != 0) {
    return tensors;
  }
  for (int64_t index = 0; index < shape[0] * per_expert; ++index) {
    tensors.push_back({*expert_tensor_name(array.name, index), array.dtype, {shape[1] / per_expert, shape[2]}});
  }
  return tensors;
}

void for_each_expert_piece(int64_t each, int64_t first, const Tensor& values, const ExpertPieceVisitor& visit) {
  for (int64_t done = 0; done < values.numel();) {
    const int64_t start = (first + done) % each;
    const int64_t count = std::min(each - start, values.numel() - done);
    visit((first + done) / each, start, values.flatten().slice(done, count));
    done += count;
  }
}

ExportedTensors::ExportedTensors(std::span<const TensorInfo> arrays) {
  std::map<std::string, Shape> shapes;
  for (const TensorInfo& array : arrays) shapes.emplace(array.name, array.shape);
  const auto holds_experts = [&](const std::optional<std::string>& path) {
    if (!path) return false;
    const Shape gate_up = shapes[*path + std::string(kGateUp)];  // An array that is absent counts as a scalar.
    const Shape down = shapes[*path + std::string(kDown)];
    return down.dims() == 3 && down.numel() > 0 && gate_up == Shape{down[0], 2 * down[2], down[1]};
  };
  for (const TensorInfo& array : arrays) {
    if (holds_experts(experts_path(array.name, kGateUp)) || holds_experts(experts_path(array.name, kDown))) {
      first_tensor_of_[array.name] = tensors_.size();
      std::ranges::move(expert_tensors(array), std::back_inserter(tensors_));
    } else {
      tensors_.push_back(array);
    }
  }
}

void ExportedTensors::for_each_piece(const std::string& array, int64_t first, const Tensor& values,
                                     const Visitor& visit) const {
  const auto split = first_tensor_of_.find(array);
  if (split == first_tensor_of_.end()) return visit(array, first, values);
  const int64_t each = tensors_[split->second].shape.numel();
  for_each_expert_piece(each, first, values, [&](int64_t index, int64_t start, const Tensor& piece) {
    visit(tensors_.at(split->second + index).name, start, piece);
  });
}

}  // namespace fsdp
