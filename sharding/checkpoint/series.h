#pragma once

#include <optional>
#include <vector>

#include "runtime/log.h"
#include "sharding/checkpoint/checkpoint.h"

namespace fsdp {

/// A folder of checkpoints, which one job at a time may change. Whatever is named step-N in it was committed whole, and
/// a kill at any moment keeps that true. Files that others have put in a checkpoint's folder stay there when the
/// checkpoint goes, beside a file named .removed, and such a folder no longer counts.
class CheckpointSeries {
 public:
  explicit CheckpointSeries(Path folder) : folder_(std::move(folder)) {}

  const Path& folder() const { return folder_; }
  Path committed(int64_t step) const;
  /// Returns the steps of the committed checkpoints, the oldest first.
  std::vector<int64_t> steps() const;

  /// Throws DamagedCheckpoint if committed(step) is a copy of another step.
  void check_name(int64_t step, const Manifest& manifest) const;

  /// Opens the newest sound checkpoint, or returns nothing if there has never been one. It warns of each newer one,
  /// naming the damaged file, and renames it to damaged-step-N. If all are damaged, it throws and renames none.
  /// Collective.
  std::optional<Checkpoint> open_newest(Communicator& host, const Logger& log = {}) const;

  // One rank makes the following calls, which are the steps of a save.

  /// Clears up after saves that were cut short, and makes an empty pending(step).
  void begin(int64_t step) const;
  Path pending(int64_t step) const;
  /// Gives pending(step) its name, durably, and only then removes all but the `keep` newest up to it. 0 keeps all.
  /// A checkpoint that cannot be removed only causes a warning.
  void commit(int64_t step, int64_t keep, const Logger& log = {}) const;
  /// Moves the whole checkpoint in `from`, which is on the same file system, to committed(step).
  void adopt(const Path& from, int64_t step) const;
  void remove(int64_t step) const;
  /// Removes every checkpoint.
  void clear() const;

 private:
  void tidy() const;
  void set_aside(int64_t step) const;

  Path folder_;
};

}  // namespace fsdp
