#pragma once

#include "hub/adapter.h"
#include "runtime/log.h"
#include "sharding/checkpoint/checkpoint.h"
#include "trainer/model_files.h"

namespace fsdp::trainer {

/// The weights and the files that an export takes from a run, a checkpoint, a model or an adapter.
struct ExportSource {
  /// Finds the source, but not the base of its adapter.
  static ExportSource locate(const Path& given);
  /// Also merges an adapter into its base.
  static ExportSource open(const Path& given);

  /// Logs that the export is done, and whatever is odd about its source.
  void report(std::string_view dtype, const Path& out, const Logger& log) const;

  Path path;  // It is the checkpoint's folder, or else an adapter's, or a model's that has weights.
  std::optional<Checkpoint> checkpoint;
  ModelFiles files;
  std::optional<models::Adapter> adapter;
  std::shared_ptr<const StateSource> weights;  // It is null if they are in a model's folder.
};

}  // namespace fsdp::trainer
