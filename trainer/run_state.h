#pragma once

#include <ctime>

#include "hub/adapter.h"
#include "runtime/log.h"
#include "sharding/checkpoint/checkpoint.h"
#include "trainer/loop.h"
#include "trainer/model_files.h"

namespace fsdp::trainer {

/// The setting under which a run records what it validates on.
inline constexpr const char* kValidationData = "val-data (its contents)";

/// The setting that says into how many micro-batches a step is divided, if its samples are packed.
inline constexpr const char* kPackedParts = "micro-batch (their number in a step)";

/// The setting that says from how many samples batch norm takes its statistics.
inline constexpr const char* kSamplesInPass = "micro-batch times ranks";

/// A run has this setting only if its model is that of its best step.
inline constexpr const char* kKeepBest = "keep-best";

/// The rules by which data is divided into samples and steps. A run keeps those that it began with.
enum class Sampling : uint8_t {
  /// Holds out the last records or images, drops the end of a stream, fills up the last step of --epochs, leaves
  /// out WebP and BMP files, and gives each record a row, on which its dropout masks depend.
  kVersion1 = 1,
  kVersion2 = 2,
};

/// What `fsdp train` keeps in a checkpoint beside the model and the optimizer. docs/checkpoints.md lists the names.
struct RunState {
  /// Values as text, by option.
  using Options = std::map<std::string, std::string>;

  /// Throws, naming the checkpoint, if another trainer wrote it.
  static RunState read(const Checkpoint& checkpoint);
  /// These read any checkpoint, which may have none of them.
  static ModelFiles files_in(const ExtraState& extra);
  static Options options_in(const ExtraState& extra);
  static std::optional<models::AdapterDescription> adapter_in(const ExtraState& extra);
  ExtraState to_extra() const;

  /// Throws if `saved` is of a run with other `fixed` options, and warns of other `free` ones. It also throws for those
  /// that could have no effect, since no step is left.
  void check_continues(const RunState& saved, bool steps_left, const Logger& log) const;

  Position position;
  Sampling sampling = Sampling::kVersion2;
  // read() takes these from the options. A checkpoint that names no dtype is from when fp32 was the only default.
  int64_t global_batch = 0, packed_parts = 0;  // Either is 0 if the options lack it.
  int64_t micro_batch = 0, keep = 0, warmup_steps = 0;
  double lr = 0;
  DType param_dtype = DType::kFloat32;

  std::tm today{};  // What chat templates print.
  Options fixed;    // With any other value of these, the weights or the position would lose their meaning.
  Options free;
  ModelFiles files;
  std::optional<models::AdapterDescription> adapter;
  std::map<std::string, std::string> references;  // See StoredReferences::Saved.
};

/// Tells a resumed run of release 0.1.0 that a corrected reading may change its samples. `difference` says what that
/// release did.
void warn_of_other_samples(std::string_view difference, const Logger& log);

}  // namespace fsdp::trainer
