#pragma once

#include <future>
#include <optional>

#include "sharding/checkpoint/series.h"
#include "sharding/checkpoint/snapshot_memory.h"

namespace fsdp {

struct CheckpointOptions {
  /// How many checkpoints to keep. 0 keeps all.
  int64_t keep = 0;
  /// The most host memory that this rank may take for a snapshot. By default there is no limit, but for shards that
  /// are offloaded to disk, which get none. On the CPU it must also fit in what the pools leave of their budget.
  std::optional<int64_t> snapshot_limit_bytes;
  Logger log;
};

/// Saves checkpoints to a folder that all ranks see. Each rank of the first sharding group writes what it holds, and
/// nothing is gathered. All calls are collective. The engine must outlive it.
class CheckpointWriter {
 public:
  CheckpointWriter(Engine& engine, CheckpointSeries series, const CheckpointOptions& options = {});
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  /// Lets a save finish, but cannot report its failure: call wait() first.
  ~CheckpointWriter();

  /// Waits for the last save, and starts one of the state as it is now: the model, the optimizer unless that is null,
  /// and rank 0's `extra`. Gradients are neither saved nor changed. It returns once a snapshot is taken, or where none
  /// fits, once the save is over.
  void save(int64_t step, Optimizer* optimizer, ExtraState extra = {});

  /// Blocks until the last save is committed. If it failed on any rank, all throw the same error, which names that
  /// rank, and the earlier checkpoints are as they were.
  void wait();
  /// Throws what wait() would, if the last save is known to have failed. It neither blocks nor communicates.
  void throw_if_failed();

 private:
  class Save;

  Engine& engine_;
  CheckpointSeries series_;
  CheckpointOptions options_;
  std::unique_ptr<Communicator> host_;  // Only saves use this communicator, since they run beside training.
  SnapshotMemory snapshot_;
  std::future<void> running_;
};

}  // namespace fsdp
