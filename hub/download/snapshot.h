// One commit of a model in the Hugging Face cache, of which any files may be missing.
#pragma once

#include <optional>
#include <set>

#include "fsdp/models.h"
#include "io/file.h"

namespace fsdp::hub {

using models::Needs;

class Snapshot {
 public:
  Snapshot(Path repository, std::string commit);

  const std::string& commit() const { return commit_; }
  const Path& folder() const { return folder_; }
  /// A link whose blob is gone does not count.
  bool has(const std::string& name) const;

  /// Returns the files that hold the weights, as far as the snapshot tells. They need not be there.
  std::vector<Path> weight_files() const;
  /// Returns a missing file without which the snapshot is of no use. A tokenizer is never one, since data may be
  /// tokens.
  std::optional<Path> first_missing(Needs needs) const;
  /// Whether it has every file that could change a result. A licence or a vocabulary in another form could not.
  bool is_whole(Needs needs) const;

  /// Takes note of the files that the commit has. The cache then records which of the usual ones it lacks, as it does
  /// for huggingface_hub, so that nobody has to ask again.
  void learn(const std::set<std::string>& files);

 private:
  /// Whether a file is not here, though the commit has it or may have it.
  bool lacks(const std::string& name) const;
  Path absence_marker(const std::string& name) const { return repository_ / ".no_exist" / commit_ / name; }
  bool has_template_in_settings() const;

  Path repository_;
  std::string commit_;
  Path folder_;
  std::optional<std::set<std::string>> listed_;
};

/// Returns those of a commit's `files` that are wanted beside the config and the weights, in the order to fetch them
/// in. The files that is_whole() looks for come last, so it never takes an interrupted download for a whole one.
std::vector<std::string> choose_small_files(const std::set<std::string>& files, Needs needs);

}  // namespace fsdp::hub
