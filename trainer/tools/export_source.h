#pragma once

#include "runtime/log.h"
#include "sharding/checkpoint/checkpoint.h"
#include "trainer/model_files.h"

namespace fsdp::trainer {

/// The weights and the files that an export takes from a run, a checkpoint or a model.
struct ExportSource {
  static ExportSource open(const Path& given);

  /// Logs that the export is done, and whatever is odd about its source.
  void report(std::string_view dtype, const Path& out, const Logger& log) const;

  Path path;  // It is the checkpoint's folder, or else a model's, which has weights.
  std::optional<Checkpoint> checkpoint;
  ModelFiles files;
};

}  // namespace fsdp::trainer
