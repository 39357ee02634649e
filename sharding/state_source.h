// Loading named arrays into slots, from memory or from files.
#pragma once

#include <map>
#include <optional>

#include "fsdp/core/export.h"
#include "sharding/slots.h"
#include "sharding/state_dict.h"

namespace fsdp {

class StateSource {
 public:
  struct Entry {
    Shape shape;
    DType dtype = DType::kFloat32;
    Piece available;       // The elements that this rank can read.
    std::string alias_of;  // The entry that this is another name for, if any.
  };
  using Entries = std::map<std::string, Entry>;

  virtual ~StateSource() = default;

  /// How messages name the source.
  virtual std::string describe() const = 0;
  virtual const Entries& entries() const = 0;
  /// Lists each array once, under its first name. By default they are in the order of their names.
  virtual std::vector<std::string> order() const;
  /// Fills a flat host tensor of the entry's dtype, or of fp32 if that is floating.
  virtual void read(const std::string& name, int64_t first, const Tensor& to) const = 0;
};

/// Writes all arrays into a folder that exists, as Hugging Face stores weights. It streams, in a few MiB.
void write_weights(const StateSource& source, const Path& folder, const ExportOptions& options);

/// Which entry each slot is to get. Making one changes nothing, and throws unless all of them fit.
struct LoadPlan {
  /// `rank` is this rank's index in its sharding group.
  LoadPlan(std::vector<Slot> targets, const StateSource& from, Strictness strictness, int rank);

  /// Copies the entries into their slots. Call it inside Engine::update_shards. Collective.
  void load(Engine& engine) const;

  std::vector<Slot> slots;
  const StateSource& source;
  std::vector<std::optional<std::string>> names;  // The name of each slot's entry.
  LoadReport report;
};

}  // namespace fsdp
