#include "sharding/state_source.h"

#include <algorithm>
#include <set>

#include "fsdp/core/format.h"
#include "runtime/check.h"
#include "sharding/weights_writer.h"

namespace fsdp {
namespace {

constexpr std::string_view kRemedy = "Check that it is for the same model and optimizer";

void check_fit(const Slot& slot, const std::string& name, const StateSource& source, int rank) {
  const StateSource::Entry& entry = source.entries().at(name);
  require(entry.shape == slot.shape, "'{}' has shape {} in {}, but shape {} is needed. {}", name, entry.shape,
          source.describe(), slot.shape, kRemedy);
  require(entry.dtype == slot.dtype || (is_compute_type(entry.dtype) && slot.dtype == DType::kFloat32),
          "'{}' is {} in {}, but {} is needed. {}", name, entry.dtype, source.describe(), slot.dtype, kRemedy);
  const Piece held = slot.held_by(rank);
  const Piece& there = entry.available;
  require(
      held.numel == 0 || (there.first <= held.first && held.first + held.numel <= there.first + there.numel),
      "{} has elements {} to {} of '{}', but this rank holds {} to {}. A sharded state dict fits the same rank with "
      "the same units. For anything else, consolidate it or use a checkpoint",
      source.describe(), there.first, there.first + there.numel, name, held.first, held.first + held.numel);
}

std::string first_of(const std::vector<std::string>& names) {
  return quote(names.front()) + (names.size() > 1 ? fmt::format(" and {} more", names.size() - 1) : "");
}

}  // namespace

std::vector<std::string> StateSource::order() const {
  std::vector<std::string> names;
  for (const auto& [name, entry] : entries()) {
    if (entry.alias_of.empty()) names.push_back(name);
  }
  return names;
}

LoadPlan::LoadPlan(std::vector<Slot> targets, const StateSource& from, Strictness strictness, int rank)
    : slots(std::move(targets)), source(from) {
  const StateSource::Entries& entries = source.entries();
  const auto array_of = [&](const std::string& name) {
    const std::string& other = entries.at(name).alias_of;
    return other.empty() ? name : other;
  };
  std::set<std::string> claimed;
  for (const Slot& slot : slots) {
    std::optional<std::string>& found = names.emplace_back();
    for (const std::string& name : slot.names) {
      if (!entries.contains(name)) continue;
      claimed.insert(array_of(name));
      if (!found) found = name;
    }
    if (found) {
      check_fit(slot, *found, source, rank);
    } else {
      report.missing.push_back(slot.names.front());
    }
  }
  for (const auto& [name, entry] : entries) {
    if (entry.alias_of.empty() && !claimed.contains(name)) report.unexpected.push_back(name);
  }
  if (strictness == Strictness::kLenient) return;
  if (!report.missing.empty() && !report.unexpected.empty()) {
    fail("{} lacks {}, and holds {} instead. {}", source.describe(), first_of(report.missing),
         first_of(report.unexpected), kRemedy);
  }
  if (!report.missing.empty()) fail("{} lacks {}. {}", source.describe(), first_of(report.missing), kRemedy);
  if (!report.unexpected.empty()) {
    fail("{} holds {}, for which there is no place. {}", source.describe(), first_of(report.unexpected), kRemedy);
  }
}

void LoadPlan::load(Engine& engine) const {
  Staging staging;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (!names[i]) continue;
    const auto read = [&](int64_t first, const Tensor& values) { source.read(*names[i], first, values); };
    prepare_to_write(engine, slots[i], read);
    const Piece held = slots[i].held_by(engine.groups().shard_host().rank());
    staging.for_each_chunk(held, slots[i].dtype, [&](int64_t first, const Tensor& values) {
      read(first, values);
      slots[i].write(first, values);
    });
  }
}

void write_weights(const StateSource& source, const Path& folder, const ExportOptions& options) {
  std::vector<TensorInfo> arrays;
  for (const std::string& name : source.order()) {
    const StateSource::Entry& entry = source.entries().at(name);
    arrays.push_back({name, entry.dtype, entry.shape});
  }
  WeightsWriter writer(folder, arrays, options);
  Staging staging;
  for (const TensorInfo& array : arrays) {
    staging.for_each_chunk({.numel = array.shape.numel()}, array.dtype, [&](int64_t first, const Tensor& values) {
      source.read(array.name, first, values);
      writer.append(array.name, values);
    });
  }
  writer.commit();
}

}  // namespace fsdp
