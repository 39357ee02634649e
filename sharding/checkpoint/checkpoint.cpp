#include "sharding/checkpoint/checkpoint.h"

#include <algorithm>

#include "collectives/agreement.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"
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
  Section(Reader& reader, std::string_view prefix) : reader_(reader) {
    for (const Manifest::Array& array : reader.manifest.arrays) {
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

  std::string describe() const override { return "the checkpoint " + reader_.folder.string(); }
  const Entries& entries() const override { return entries_; }
  /// The first names, as they were saved.
  const std::vector<std::string>& order() const { return order_; }

  void read(const std::string& name, int64_t first, const Tensor& to) const override {
    reader_.read(*arrays_.at(name), first, to);
  }

 private:
  Reader& reader_;
  Entries entries_;
  std::vector<std::string> order_;
  std::map<std::string, const Manifest::Array*> arrays_;
};

Checkpoint::Checkpoint(const Path& folder) : reader_(std::make_unique<Reader>(folder)) { reader_->verify(0, 1); }

Checkpoint::Checkpoint(const Path& folder, Communicator& host) {
  std::optional<std::string> damage;
  together(host, "open a checkpoint", [&] {
    try {
      reader_ = std::make_unique<Reader>(folder);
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

ExtraState Checkpoint::extra() const { return read_extra(*reader_); }

ExtraState Checkpoint::read_extra(const Path& folder) {
  Reader reader(folder);
  verify_part(folder, reader.manifest, 0);
  return read_extra(reader);
}

ExtraState Checkpoint::read_extra(Reader& reader) {
  const Section section(reader, kExtraSection);
  ExtraState extra;
  for (const auto& [name, entry] : section.entries()) {
    std::string& bytes = extra[name] = std::string(entry.shape.numel(), '\0');
    section.read(name, 0, Tensor::borrow(bytes.data(), std::ssize(bytes), DType::kUInt8));
  }
  return extra;
}

LoadReport Checkpoint::load(Engine& engine, Optimizer* optimizer, Strictness strictness) const {
  engine.require_own_weights("load a checkpoint");
  const int rank = engine.groups().shard_host().rank();
  const Section model(*reader_, kModelSection);
  const Section moments(*reader_, kOptimizerSection);
  const Section averages(*reader_, kAverageSection);
  // A parameter that was frozen until the save has no state there, under any of its names.
  const auto was_frozen = [&](ParameterId id) {
    const std::string prefix = engine.spec(id).name + "/";
    const auto next = moments.entries().lower_bound(prefix);
    return !moments.entries().empty() && (next == moments.entries().end() || !next->first.starts_with(prefix));
  };
  std::vector<LoadPlan> plans;
  together(engine.host(), "load a checkpoint", [&] {
    plans.emplace_back(model_slots(engine), model, strictness, rank);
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
      plan.load(rank);
      report.missing.insert(report.missing.end(), plan.report.missing.begin(), plan.report.missing.end());
      report.unexpected.insert(report.unexpected.end(), plan.report.unexpected.begin(), plan.report.unexpected.end());
    }
  });
  if (optimizer != nullptr) engine.set_step(step() + 1);
  return report;
}

std::unique_ptr<const StateSource> Checkpoint::model() const {
  return std::make_unique<const Section>(*reader_, kModelSection);
}

void Checkpoint::export_weights(const Path& folder, const ExportOptions& options) const {
  const Section model(*reader_, kModelSection);
  std::vector<TensorInfo> arrays;
  for (const std::string& name : model.order()) {
    const StateSource::Entry& entry = model.entries().at(name);
    arrays.push_back({name, entry.dtype, entry.shape});
  }
  WeightsWriter writer(folder, arrays, options);
  Staging staging;
  for (const TensorInfo& array : arrays) {
    staging.for_each_chunk({.numel = array.shape.numel()}, array.dtype, [&](int64_t first, const Tensor& values) {
      model.read(array.name, first, values);
      writer.append(array.name, values);
    });
  }
  writer.commit();
}

}  // namespace fsdp
