#pragma once

#include <map>
#include <memory>

#include "sharding/checkpoint/manifest.h"
#include "sharding/state_source.h"
#include "sharding/weights_writer.h"

namespace fsdp {

/// A trainer's own state, such as its schedule, random keys and place in the data: any bytes, under UTF-8 names.
using ExtraState = std::map<std::string, std::string>;

/// The sections that start an array's names.
inline constexpr std::string_view kModelSection = "model/";
inline constexpr std::string_view kBaseSection = "base/";
inline constexpr std::string_view kOptimizerSection = "optimizer/";
inline constexpr std::string_view kAverageSection = "average/";
inline constexpr std::string_view kExtraSection = "extra/";

/// Throws DamagedCheckpoint unless the part has the size, the checksum and the tensors that the manifest says.
void verify_part(const Path& checkpoint, const Manifest& manifest, int part);

/// A saved checkpoint whose every byte has been verified.
class Checkpoint {
 public:
  /// Opens and verifies the checkpoint in one process, with no ranks and no device.
  explicit Checkpoint(const Path& folder);
  /// Opens the checkpoint collectively. The ranks share the work of verifying it, and all throw the same error.
  Checkpoint(const Path& folder, Communicator& host);
  Checkpoint(Checkpoint&&) noexcept;
  Checkpoint& operator=(Checkpoint&&) noexcept;
  ~Checkpoint();

  /// Reads the extra state alone, and verifies only the part that holds it.
  static ExtraState read_extra(const Path& folder);

  const Path& folder() const;
  const Manifest& manifest() const;
  int64_t step() const { return manifest().step; }
  ExtraState extra() const;

  /// Each rank reads what it holds, whatever the ranks, units, offload and precision were at the save. The optimizer
  /// may be null. If anything does not fit, all ranks throw, and nothing has changed. A parameter that was frozen at
  /// the save starts with fresh state. An average that only one side has is always just reported. The engine must
  /// have read the base that the checkpoint leaves out. Collective.
  LoadReport load(Engine& engine, Optimizer* optimizer, Strictness strictness = Strictness::kStrict) const;

  /// Returns the fingerprint of each parameter that the checkpoint leaves out, since it is a part of a base.
  std::map<std::string, int64_t> base() const;
  /// Returns the model's other parameters and its buffers, to be read by ranges.
  std::shared_ptr<const StateSource> model() const;

 private:
  class Reader;
  class Section;

  static ExtraState read_extra(const std::shared_ptr<Reader>& reader);

  std::vector<Slot> slots_beside_base(Engine& engine) const;

  std::shared_ptr<Reader> reader_;
};

}  // namespace fsdp
