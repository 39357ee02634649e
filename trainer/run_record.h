#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "io/file.h"

namespace fsdp::trainer {

/// What a run was made from.
struct Recipe {
  /// The options that were given, such as {"--lr", {"0.1"}}, with absolute paths.
  std::map<std::string, std::vector<std::string>> options;
  /// The values that took effect, as RunState has them.
  std::map<std::string, std::string> fixed, free;
  int ranks = 0;
};

/// The file in a run's folder that says what the run was made from, and which files in the folder are its own.
struct RunRecord {
  static constexpr const char* kFile = "fsdp-run.json";
  static constexpr const char* kDraft = "fsdp-run.json.partial";
  static constexpr const char* kAdapter = "adapter";

  /// Returns where one of the model_files is. Those whose names start with "adapter/" lie beside model/, not in it.
  static Path place(const Path& run, const Path& name) {
    return *name.begin() == kAdapter ? run / name : run / "model" / name;
  }

  /// Returns nothing if the folder has no record.
  static std::optional<RunRecord> read(const Path& run);
  /// Returns the folder's record, or else what its contents tell. Only a real record has a recipe.
  static RunRecord read_or_infer(const Path& run);
  /// Replaces the folder's record in one durable step.
  void write(const Path& run) const;

  /// Whether all the weights that the run wrote are still in its model/.
  bool has_weights(const Path& run) const;
  /// Whether a file in model/ is one that the run wrote, but has other contents now.
  bool was_edited(const Path& run, const std::string& name) const;
  /// The step that model/ is the result of, if the run has not gone on since.
  std::optional<int64_t> finished_step() const;

  std::optional<Recipe> recipe;
  /// The size of each file that a run wrote in model/, by its path within that folder, and in adapter/.
  std::map<std::string, int64_t> model_files;
  /// What identify_contents() gave for those files when they were written. An inferred record has none.
  std::map<std::string, std::string> model_contents;
  /// The step, dtype and file size of model/, starting with "step N". It is empty once the run goes on.
  std::string model_stamp;
  /// A job with --overwrite has set this run's metrics aside, but has not yet committed anything in its place.
  bool overwriting = false;

  // A change to several files is recorded before it is made, so that the next job can finish it after a kill.
  bool installs_model = false;
  bool installs_checkpoint = false;
  std::vector<std::string> stale_model_files;
  std::vector<int64_t> stale_steps;
};

/// Returns a checksum of a file, or past 4 GiB a fingerprint.
std::string identify_contents(const Path& path);

/// Whether a file in a model's folder holds weights or is their index.
bool names_weights(const std::string& name);

/// The size of each file in a model's folder that belongs to the model: its weights, its config and its tokenizer.
std::map<std::string, int64_t> list_model_files(const Path& folder);

/// Whether a file starts with a line of the metrics that fsdp train writes.
bool holds_run_metrics(const Path& path);

}  // namespace fsdp::trainer
