#include "sharding/checkpoint/checkpoint_writer.h"

#include <bit>
#include <cstring>

#include "collectives/agreement.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "sharding/slots.h"

namespace fsdp {
namespace {

void add_section(std::vector<Slot>& all, std::string_view section, std::vector<Slot> slots) {
  for (Slot& slot : slots) {
    for (std::string& name : slot.names) name.insert(0, section);
    all.push_back(std::move(slot));
  }
}

std::vector<Slot> extra_slots(const ExtraState& extra) {
  std::vector<Slot> slots;
  for (const auto& entry : extra) {
    const auto read = [&bytes = entry.second](int64_t first, const Tensor& to) {
      std::memcpy(to.data(), bytes.data() + first, to.bytes());
    };
    slots.push_back(
        {.names = {entry.first}, .shape = {std::ssize(entry.second)}, .dtype = DType::kUInt8, .read = read});
  }
  return slots;
}

}  // namespace

/// One save. After take_snapshot() it needs nothing of the engine, so any thread may run it.
class CheckpointWriter::Save {
 public:
  Save(CheckpointWriter& writer, int64_t step, Optimizer* optimizer, ExtraState extra)
      : series_(writer.series_),
        options_(writer.options_),
        host_(*writer.host_),
        device_(writer.engine_.backend().device()),
        snapshot_(writer.snapshot_),
        extra_(std::move(extra)) {
    std::vector<Slot> slots;
    SavedModel model = saved_model_slots(writer.engine_);
    add_section(slots, kModelSection, std::move(model.arrays));
    add_section(slots, kBaseSection, std::move(model.fingerprints));
    if (optimizer != nullptr) add_section(slots, kOptimizerSection, optimizer_slots(*optimizer));
    for (WeightAverage& average : writer.engine_.averages()) add_section(slots, kAverageSection, average.slots());
    add_section(slots, kExtraSection, extra_slots(extra_));
    manifest_.step = step;
    manifest_.parts.resize(writer.engine_.groups().shard_host().size());
    for (const Slot& slot : slots) {
      if (host_.rank() == 0) list(slot);
      if (!writes()) continue;
      const Piece piece = slot.owned_by(host_.rank());
      if (piece.numel > 0) own_.push_back({slot, piece});
    }
  }

  /// Returns false if the snapshot would take more than `limit_bytes`, or more than the system has.
  bool take_snapshot(int64_t limit_bytes) {
    const auto room_for = [](const Own& each) { return round_up(each.piece.numel * size_of(each.slot.dtype), 64); };
    int64_t bytes = 0;
    for (const Own& each : own_) bytes += room_for(each);
    if (bytes == 0) return true;
    if (bytes > limit_bytes) return false;
    std::byte* next = snapshot_.take(bytes);
    if (next == nullptr) return false;
    for (Own& each : own_) {
      each.copy = Tensor::borrow(next, each.piece.numel, each.slot.dtype);
      each.slot.read(each.piece.first, each.copy);
      next += room_for(each);
    }
    return true;
  }

  void run() {
    const int64_t step = manifest_.step;
    const std::string label = fmt::format("save of step {}", step);
    const auto on_first_rank = [&](const auto& action) {
      together(host_, label, [&] {
        if (host_.rank() == 0) action();
      });
    };
    try {
      on_first_rank([&] { series_.begin(step); });
      Manifest::Part part;
      together(host_, label, [&] {
        if (writes()) part = write_part(series_.pending(step) / part_name(host_.rank()));
      });
      collect_parts(part, label);
      on_first_rank([&] {
        write_file(series_.pending(step) / kManifestFile, manifest_.text());
        series_.commit(step, options_.keep, options_.log);
      });
    } catch (const PeerError&) {
      throw;  // The job is over, and other ranks may still be writing. The next run tidies up.
    } catch (const Error& error) {
      std::error_code ignored;
      if (host_.rank() == 0) std::filesystem::remove_all(series_.pending(step), ignored);
      fail("the checkpoint of step {} could not be saved: {}", step, error.what());
    }
  }

 private:
  struct Own {
    Slot slot;
    Piece piece;
    Tensor copy;  // The piece's copy in the snapshot, if there is one.
  };

  bool writes() const { return host_.rank() < std::ssize(manifest_.parts); }

  void list(const Slot& slot) {
    Manifest::Array& array = manifest_.arrays.emplace_back(Manifest::Array{slot.names, slot.shape, slot.dtype});
    for (int part = 0; part < std::ssize(manifest_.parts); ++part) {
      if (const int64_t numel = slot.owned_by(part).numel; numel > 0) array.ranges.push_back({part, numel});
    }
  }

  Manifest::Part write_part(const Path& path) {
    require(std::filesystem::is_directory(path.parent_path()),
            "{} is not there, though rank 0 has made it. Save to a file system that all ranks share",
            path.parent_path().string());
    std::vector<TensorInfo> tensors;
    tensors.reserve(own_.size());
    for (const Own& each : own_) tensors.push_back({each.slot.names.front(), each.slot.dtype, {each.piece.numel}});
    SafetensorsWriter file(path, std::move(tensors), {{"format", "pt"}, {"step", std::to_string(manifest_.step)}});
    Staging staging(device_);
    for (const Own& each : own_) {
      const std::string& name = each.slot.names.front();
      if (each.copy.defined()) {
        file.append(name, each.copy);
        continue;
      }
      staging.for_each_chunk(each.piece, each.slot.dtype, [&](int64_t first, const Tensor& values) {
        each.slot.read(first, values);
        file.append(name, values);
      });
    }
    snapshot_.offer_back();
    file.commit();
    return measure_part(path);
  }

  void collect_parts(const Manifest::Part& own, std::string_view label) {
    std::array<int64_t, 2> mine{own.bytes, std::bit_cast<int64_t>(own.checksum)};
    std::vector<int64_t> all(mine.size() * host_.size());
    host_.all_gather(Tensor::borrow(all), Tensor::borrow(mine), label).wait();
    for (size_t part = 0; part < manifest_.parts.size(); ++part) {
      manifest_.parts[part] = {all[2 * part], std::bit_cast<uint64_t>(all[2 * part + 1])};
    }
  }

  CheckpointSeries series_;
  const CheckpointOptions& options_;
  Communicator& host_;
  Device& device_;  // Only a save without a snapshot uses the device.
  SnapshotMemory& snapshot_;
  ExtraState extra_;
  Manifest manifest_;  // Only rank 0 lists the arrays.
  std::vector<Own> own_;
};

CheckpointWriter::CheckpointWriter(Engine& engine, CheckpointSeries series, const CheckpointOptions& options)
    : engine_(engine), series_(std::move(series)), options_(options), host_(engine.host().duplicate()) {
  require(options.keep >= 0, "cannot keep {} checkpoints. Give a positive number, or 0 for all", options.keep);
  const bool on_disk = engine.options().offload.to == Offload::kDisk;
  options_.snapshot_limit_bytes =
      options.snapshot_limit_bytes.value_or(on_disk ? 0 : std::numeric_limits<int64_t>::max());
}

CheckpointWriter::~CheckpointWriter() {
  if (running_.valid()) running_.wait();
}

void CheckpointWriter::save(int64_t step, Optimizer* optimizer, ExtraState extra) {
  engine_.require_idle("save a checkpoint");
  engine_.require_own_weights("save a checkpoint");
  wait();
  auto save = std::make_unique<Save>(*this, step, optimizer, std::move(extra));
  int64_t limit_bytes = *options_.snapshot_limit_bytes;
  if (Device& device = engine_.backend().device(); device.space() == Space::kHost) {
    limit_bytes = std::min(limit_bytes, device.budget().limit() - device.total_stats().reserved_bytes);
  }
  const bool snapshot = save->take_snapshot(limit_bytes);
  // A rank without a snapshot must write now. Its failure waits for wait(), as that of the others does.
  running_ =
      std::async(snapshot ? std::launch::async : std::launch::deferred, [save = std::move(save)] { save->run(); });
  if (!snapshot) running_.wait();
}

void CheckpointWriter::wait() {
  if (running_.valid()) running_.get();
}

void CheckpointWriter::throw_if_failed() {
  if (running_.valid() && running_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) wait();
}

}  // namespace fsdp
