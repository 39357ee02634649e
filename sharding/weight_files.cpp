#include "sharding/weight_files.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "fsdp/core/format.h"
#include "io/json.h"
#include "kernels/cpu/host_math.h"
#include "runtime/check.h"
#include "sharding/expert_tensors.h"
#include "sharding/slots.h"
#include "sharding/weights_writer.h"

namespace fsdp {
namespace {

constexpr std::string_view kMismatchRemedy = "Check that the weights and the configuration belong to the same model";
constexpr int64_t kMaxIndexBytes = int64_t{16} << 20;

/// A job keeps masks and other narrow integers as int32.
bool widens_to(DType stored, DType needed) {
  return stored == needed || (needed == DType::kInt32 && !is_compute_type(stored) && size_of(stored) < 4);
}

template <class Stored>
void read_widened(const SafetensorsReader& file, const StoredTensor& stored, int64_t first, const Tensor& to) {
  std::vector<Stored> narrow(to.numel());
  file.read(stored.name, first, Tensor::borrow(narrow.data(), to.numel(), stored.dtype));
  std::ranges::copy(narrow, to.values<int32_t>().begin());
}

/// Returns the names of one tensor of a stacked array that has these `names`.
std::vector<std::string> names_of_expert_tensor(const std::vector<std::string>& names, int64_t index) {
  std::vector<std::string> found;
  for (const std::string& name : names) {
    if (const std::optional<std::string> tensor = expert_tensor_name(name, index)) found.push_back(*tensor);
  }
  return found;
}

}  // namespace

std::vector<Path> read_weights_index(const Path& path) {
  const Json index = read_json_object(path, kMaxIndexBytes);
  const auto map = index.find("weight_map");
  require(map != index.end() && map->is_object() && !map->empty(), "{} has no weight_map. Fetch it again",
          path.string());
  std::set<Path> parts;
  for (const Json& part : *map) {
    require(part.is_string() && !Path(part.get<std::string>()).has_parent_path(),
            "{} lists a part that is not a file beside it. Fetch it again", path.string());
    parts.insert(path.parent_path() / part.get<std::string>());
  }
  return {parts.begin(), parts.end()};
}

std::vector<Path> weight_files_in(const Path& folder) {
  if (present(folder / kWeightsFile)) return {folder / kWeightsFile};
  return present(folder / kWeightsIndexFile) ? read_weights_index(folder / kWeightsIndexFile) : std::vector<Path>();
}

WeightFiles::WeightFiles(const std::vector<Path>& paths, const Rename& rename, Names left_out)
    : left_out_(std::move(left_out)) {
  require(!paths.empty(), "no weight files were given");
  for (const Path& path : paths) {
    const SafetensorsReader& file = *files_.emplace_back(std::make_unique<SafetensorsReader>(path));
    for (const auto& [stored, tensor] : file.tensors()) {
      const std::optional<std::string> name = rename ? rename(stored) : stored;
      if (!name || left_out_.contains(*name)) continue;
      if (const std::optional<std::string> stacked = stacked_name_of(*name)) {
        if (left_out_.contains(*stacked)) continue;
        apart_.insert(*stacked);
      }
      if (!entries_.emplace(*name, Entry{&file, &tensor}).second) {
        fail("{} holds a second copy of {}. Keep one", path.string(), quote(*name));
      }
    }
  }
}

std::vector<WeightFiles::Entry> WeightFiles::find(const std::vector<std::string>& names) const {
  std::vector<Entry> found;
  for (const std::string& name : names) {
    if (const auto entry = entries_.find(name); entry != entries_.end()) found.push_back(entry->second);
  }
  return found;
}

bool WeightFiles::stores_apart(const std::vector<std::string>& names) const {
  return std::ranges::any_of(names, [&](const std::string& name) { return apart_.contains(name); });
}

/// Returns what the files must hold for a slot: the slot itself, or else a slot for each tensor of its experts.
std::vector<Slot> WeightFiles::as_stored(const Slot& slot) const {
  if (!stores_apart(slot.names)) return {slot};
  if (const std::vector<Entry> stacked = find(slot.names); !stacked.empty()) {
    fail("{} holds {}, whose experts are also stored one by one. Keep one form", stacked.front().file->path().string(),
         quote(stacked.front().tensor->name));
  }
  std::vector<Slot> parts;
  for (const TensorInfo& tensor : expert_tensors({slot.names.front(), slot.dtype, slot.shape})) {
    parts.push_back({names_of_expert_tensor(slot.names, std::ssize(parts)), tensor.shape, tensor.dtype});
  }
  return parts.empty() ? std::vector{slot} : parts;
}

void WeightFiles::check(std::span<const ParameterSpec> parameters, std::span<const BufferSpec> buffers) const {
  std::vector<Slot> slots;
  for (const ParameterSpec& parameter : parameters) {
    std::vector<std::string>& names = slots.emplace_back(Slot{{parameter.name}, parameter.shape}).names;
    names.insert(names.end(), parameter.aliases.begin(), parameter.aliases.end());
  }
  for (const BufferSpec& buffer : buffers) slots.push_back({{buffer.name}, buffer.shape, buffer.dtype});
  check_slots(slots);
}

void WeightFiles::check_stored(const Slot& slot, std::set<const StoredTensor*>& claimed) const {
  const bool floating = slot.dtype == DType::kFloat32;
  const std::vector<Entry> copies = find(slot.names);
  require(!copies.empty() || !floating || left_out_.contains(slot.names.front()), "{}{} has no weights for '{}'. {}",
          files_.front()->path().string(), files_.size() > 1 ? " with its other parts" : "", slot.names.front(),
          kMismatchRemedy);
  for (const auto& [file, tensor] : copies) {
    require(tensor->shape == slot.shape, "'{}' has shape {} in {}, but the model needs {}. {}", tensor->name,
            tensor->shape, file->path().string(), slot.shape, kMismatchRemedy);
    require(floating ? is_compute_type(tensor->dtype) : widens_to(tensor->dtype, slot.dtype),
            "'{}' is {} in {}. Save {}", tensor->name, tensor->dtype, file->path().string(),
            floating ? "the model as fp32, bf16 or fp16" : fmt::format("it as {}", slot.dtype));
    claimed.insert(tensor);
  }
}

void WeightFiles::check_slots(const std::vector<Slot>& slots) const {
  std::set<const StoredTensor*> claimed;
  for (const Slot& slot : slots) {
    for (const Slot& stored : as_stored(slot)) check_stored(stored, claimed);
  }
  for (const auto& [name, entry] : entries_) {
    if (claimed.contains(entry.tensor)) continue;
    fail("{} holds {}, which the model does not have. {}", entry.file->path().string(), quote(entry.tensor->name),
         kMismatchRemedy);
  }
}

LoadReport WeightFiles::leave_out_misfits(Engine& engine) {
  LoadReport report;
  std::map<std::string, Entry> kept;
  for (const Slot& slot : model_slots(engine)) {
    const std::vector<Slot> parts = as_stored(slot);
    std::map<std::string, Entry> taken;
    bool usable = true;
    for (const Slot& part : parts) {
      const std::vector<Entry> copies = find(part.names);
      const bool fits =
          std::ranges::all_of(copies, [&](const Entry& each) { return each.tensor->shape == part.shape; });
      if (!fits) report.other_shape.push_back(part.names.front());
      if (copies.empty() && part.dtype == DType::kFloat32) report.missing.push_back(part.names.front());
      usable = usable && fits && !copies.empty();
      for (const std::string& name : part.names) taken.insert(entries_.extract(name));
    }
    if (usable) {
      kept.merge(taken);
      continue;
    }
    left_out_.insert(slot.names.front());
    for (const std::string& name : slot.names) apart_.erase(name);
    // One expert that does not fit leaves all of them as they were, and the report must say so.
    if (parts.front().names != slot.names) report.missing.push_back(slot.names.front());
  }
  for (const auto& [name, entry] : std::exchange(entries_, std::move(kept))) report.unexpected.push_back(name);
  return report;
}

DType WeightFiles::dtype_of(const std::vector<std::string>& names) const {
  if (!stores_apart(names)) return find(names).at(0).tensor->dtype;
  std::set<DType> dtypes;
  for (int64_t index = 0; holds(names_of_expert_tensor(names, index)); ++index) {
    dtypes.insert(dtype_of(names_of_expert_tensor(names, index)));
  }
  return dtypes.size() == 1 ? *dtypes.begin() : DType::kFloat32;
}

void WeightFiles::read_entry(const Entry& entry, int64_t first, const Tensor& to, Kind kind) {
  const StoredTensor& stored = *entry.tensor;
  if (stored.dtype == DType::kInt16) return read_widened<int16_t>(*entry.file, stored, first, to);
  if (stored.dtype == DType::kInt8) return read_widened<int8_t>(*entry.file, stored, first, to);
  if (size_of(stored.dtype) == 1) return read_widened<uint8_t>(*entry.file, stored, first, to);
  if (to.dtype() != DType::kFloat32) return entry.file->read(stored.name, first, to);
  const std::span values = to.values<float>();
  if (stored.dtype == DType::kFloat32) {
    entry.file->read(stored.name, first, to);
  } else {
    std::vector<uint16_t> halves(values.size());
    entry.file->read(stored.name, first, Tensor::borrow(halves.data(), std::ssize(halves), stored.dtype));
    kernels::cpu::scale_now({values.data()}, {halves.data(), stored.dtype}, std::ssize(values));
  }
  require(
      std::ranges::all_of(values, [&](float x) { return kind == Kind::kBuffer ? !std::isnan(x) : std::isfinite(x); }),
      "'{}' in {} holds NaN or infinity, so the model is damaged. Fetch it again, or use an earlier one", stored.name,
      entry.file->path().string());
}

void WeightFiles::read(const std::vector<std::string>& names, int64_t first, const Tensor& to, Kind kind) const {
  if (stores_apart(names)) {
    const int64_t each = find(names_of_expert_tensor(names, 0)).at(0).tensor->shape.numel();
    return for_each_expert_piece(each, first, to, [&](int64_t index, int64_t start, const Tensor& piece) {
      read(names_of_expert_tensor(names, index), start, piece, kind);
    });
  }
  const std::vector<Entry> copies = find(names);
  read_entry(copies.at(0), first, to, kind);
  for (const Entry& copy : std::span(copies).subspan(1)) {
    std::vector<float> again(to.numel());
    read_entry(copy, first, Tensor::borrow(again), kind);
    require(std::ranges::equal(again, to.values<float>()),
            "the model ties '{}' to '{}', but they differ in {}. Untie them, as \"tie_word_embeddings\": false at the "
            "top level of config.json does",
            copy.tensor->name, copies.front().tensor->name, copy.file->path().string());
  }
}

void WeightFiles::read_own(Engine& engine, bool keep) const {
  const std::vector<Slot> slots = model_slots(engine);
  check_slots(slots);
  Staging staging;
  for (const Slot& slot : slots) {
    if (!holds(slot.names)) continue;
    const auto next = [&](int64_t first, const Tensor& values) {
      read(slot.names, first, values, slot.layout != nullptr ? Kind::kParameter : Kind::kBuffer);
    };
    if (keep) prepare_to_write(engine, slot, next);
    const auto take = [&](int64_t first, const Tensor& values) {
      next(first, values);
      if (keep) slot.write(first, values);
    };
    staging.for_each_chunk(slot.held_by(engine.groups().shard_host().rank()), slot.dtype, take);
  }
}

void WeightFiles::load(Engine& engine) const {
  engine.update_shards([&] { read_own(engine, true); });
}

}  // namespace fsdp
