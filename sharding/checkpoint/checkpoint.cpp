#include "sharding/checkpoint/checkpoint.h"

#include <algorithm>

#include "collectives/agreement.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"
#include "sharding/flat_parameter.h"
#include "sharding/state_source.h"

namespace fsdp {
namespace {

void write_zeros(const std::vector<Slot>& slots, int rank) {
  Staging staging;
  for (const Slot& slot : slots) {
    staging.for_each_chunk(slot.held_by(rank), slot.dtype, [&](int64_t first, const Tensor& values) {
      std::fill_n(values.data(), values.bytes(), std::byte{0});
      slot.write(first, values);
    });
  }
}

}  // namespace

void verify_part(const Path& checkpoint, const Manifest& manifest, int part) {
  const Path path = checkpoint / part_name(part);
  const Manifest::Part& recorded = manifest.parts.at(part);
  require_present(path);
  try {
    const Manifest::Part found = measure_part(path);
    require(found.bytes == recorded.bytes, "{} is damaged: it has {} bytes, and {} were written", path.string(),
            found.bytes, recorded.bytes);
    require(found.checksum == recorded.checksum, "{} is damaged: it does not match its checksum", path.string());

    const SafetensorsReader file(path);
    for (const Manifest::Array& array : manifest.arrays) {
      const auto range = std::ranges::find(array.ranges, part, &Manifest::Range::part);
      if (range == array.ranges.end()) continue;
      const auto stored = file.tensors().find(array.names.front());
      require(stored != file.tensors().end() && stored->second.dtype == array.dtype &&
                  stored->second.shape.numel() == range->numel,
              "{} is damaged: it does not hold {} as the manifest says", path.string(), quote(array.names.front()));
    }
  } catch (const Error& error) {
    throw DamagedCheckpoint(error.what());
  }
}

class Checkpoint::Reader {
 public:
  explicit Reader(Path path) : folder(std::move(path)), manifest(Manifest::read(folder)) {}

  void verify(int first, int stride) const {
    for (int part = first; part < std::ssize(manifest.parts); part += stride) verify_part(folder, manifest, part);
  }

  void read(const Manifest::Array& array, int64_t first, const Tensor& to) {
    int64_t start = 0;
    for (const Manifest::Range& range : array.ranges) {
      const Piece overlap = Piece{.offset = start, .numel = range.numel}.within(first, to.numel());
      if (overlap.numel > 0)
        open(range.part).read(array.names.front(), overlap.first, to.slice(overlap.offset, overlap.numel));
      start += range.numel;
    }
  }

  const Path folder;
  const Manifest manifest;

 private:
  const SafetensorsReader& open(int part) {
    constexpr size_t kMaxOpen = 512;
    if (open_.size() == kMaxOpen && !open_.contains(part)) open_.erase(std::prev(open_.end()));
    return open_.try_emplace(part, folder / part_name(part)).first->second;
  }

  std::map<int, SafetensorsReader> open_;
};

/// The arrays of one section, without its prefix.
class Checkpoint::Section final : public StateSource {
 public:
  Section(std::shared_ptr<Reader> reader, std::string_view prefix) : reader_(std::move(reader)) {
    for (const Manifest::Array& array : reader_->manifest.arrays) {
      if (!array.names.front().starts_with(prefix)) continue;
      const std::string& first = order_.emplace_back(array.names.front().substr(prefix.size()));
      for (const std::string& stored : array.names) {
        if (!stored.starts_with(prefix)) continue;
        const std::string name = stored.substr(prefix.size());
        entries_[name] = {array.shape, array.dtype, {.numel = array.shape.numel()}, name == first ? "" : first};
        arrays_[name] = &array;
      }
    }
  }

  std::string describe() const override { return "the checkpoint " + reader_->folder.string(); }
  const Entries& entries() const override { return entries_; }
  std::vector<std::string> order() const override { return order_; }

  void read(const std::string& name, int64_t first, const Tensor& to) const override {
    reader_->read(*arrays_.at(name), first, to);
  }

 private:
  std::shared_ptr<Reader> reader_;
  Entries entries_;
  std::vector<std::string> order_;
  std::map<std::string, const Manifest::Array*> arrays_;
};

Checkpoint::Checkpoint(const Path& folder) : reader_(std::make_shared<Reader>(folder)) { reader_->verify(0, 1); }

Checkpoint::Checkpoint(const Path& folder, Communicator& host) {
  std::optional<std::string> damage;
  together(host, "open a checkpoint", [&] {
    try {
      reader_ = std::make_shared<Reader>(folder);
      reader_->verify(host.rank(), host.size());
    } catch (const DamagedCheckpoint& error) {
      damage = error.what();
    }
  });
  if (const auto first = first_complaint(host, damage, "verify a checkpoint")) throw DamagedCheckpoint(first->text);
}

Checkpoint::Checkpoint(Checkpoint&&) noexcept = default;
Checkpoint& Checkpoint::operator=(Checkpoint&&) noexcept = default;
Checkpoint::~Checkpoint() = default;

const Path& Checkpoint::folder() const { return reader_->folder; }

const Manifest& Checkpoint::manifest() const { return reader_->manifest; }

ExtraState Checkpoint::extra() const { return read_extra(reader_); }

ExtraState Checkpoint::read_extra(const Path& folder) {
  const auto reader = std::make_shared<Reader>(folder);
  verify_part(folder, reader->manifest, 0);
  return read_extra(reader);
}

ExtraState Checkpoint::read_extra(const std::shared_ptr<Reader>& reader) {
  const Section section(reader, kExtraSection);
  ExtraState extra;
  for (const auto& [name, entry] : section.entries()) {
    std::string& bytes = extra[name] = std::string(entry.shape.numel(), '\0');
    section.read(name, 0, Tensor::borrow(bytes.data(), std::ssize(bytes), DType::kUInt8));
  }
  return extra;
}

std::map<std::string, int64_t> Checkpoint::base() const {
  const Section section(reader_, kBaseSection);
  std::map<std::string, int64_t> fingerprints;
  for (const auto& [name, entry] : section.entries()) {
    section.read(name, 0, Tensor::borrow(&fingerprints[name], 1, DType::kInt64));
  }
  return fingerprints;
}

/// Throws unless the engine has the base that the checkpoint leaves out.
std::vector<Slot> Checkpoint::slots_beside_base(Engine& engine) const {
  std::map<std::string, int64_t> left_out = base();
  std::vector<Slot> slots = model_slots(engine);
  std::erase_if(slots, [&](const Slot& slot) {
    const auto saved = left_out.extract(slot.names.front());
    if (!saved) return false;
    require(slot.flat != nullptr && slot.flat->member(slot.member).fingerprint.has_value(),
            "the checkpoint {} holds adapters, and leaves out their base, such as {}. Load the base's weights and add "
            "the adapters before the model is sharded",
            folder().string(), quote(saved.key()));
    require(slot.flat->member(slot.member).fingerprint == saved.mapped(),
            "the checkpoint {} was trained over another base, in which {} has other values. Give the model that it "
            "started from",
            folder().string(), quote(saved.key()));
    return true;
  });
  if (!left_out.empty()) {
    fail("the checkpoint {} was trained over another base, which has {}. Give the model that it started from",
         folder().string(), quote(left_out.begin()->first));
  }
  return slots;
}

LoadReport Checkpoint::load(Engine& engine, Optimizer* optimizer, Strictness strictness) const {
  engine.require_own_weights("load a checkpoint");
  const int rank = engine.groups().shard_host().rank();
  const Section model(reader_, kModelSection);
  const Section moments(reader_, kOptimizerSection);
  const Section averages(reader_, kAverageSection);
  // A parameter that was frozen until the save has no state there, under any of its names.
  const auto was_frozen = [&](ParameterId id) {
    const std::string prefix = engine.spec(id).name + "/";
    const auto next = moments.entries().lower_bound(prefix);
    return !moments.entries().empty() && (next == moments.entries().end() || !next->first.starts_with(prefix));
  };
  std::vector<LoadPlan> plans;
  together(engine.host(), "load a checkpoint", [&] {
    plans.emplace_back(slots_beside_base(engine), model, strictness, rank);
    if (optimizer != nullptr) {
      optimizer->make_state_for([&](const std::string& name) { return moments.entries().contains(name); });
      plans.emplace_back(optimizer_slots(*optimizer, std::not_fn(was_frozen)), moments, strictness, rank);
    }
    std::vector<Slot> averaged;
    for (WeightAverage& average : engine.averages()) std::ranges::move(average.slots(), std::back_inserter(averaged));
    plans.emplace_back(std::move(averaged), averages, Strictness::kLenient, rank);
  });

  LoadReport report;
  engine.update_shards([&] {
    std::ranges::for_each(engine.averages(), &WeightAverage::reset);
    if (optimizer != nullptr) write_zeros(optimizer_slots(*optimizer, was_frozen), rank);
    for (const LoadPlan& plan : plans) {
      plan.load(engine);
      report.missing.insert(report.missing.end(), plan.report.missing.begin(), plan.report.missing.end());
      report.unexpected.insert(report.unexpected.end(), plan.report.unexpected.begin(), plan.report.unexpected.end());
    }
  });
  if (optimizer != nullptr) engine.set_step(step() + 1);
  return report;
}

std::shared_ptr<const StateSource> Checkpoint::model() const {
  return std::make_shared<const Section>(reader_, kModelSection);
}

}  // namespace fsdp
