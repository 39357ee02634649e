// Datasets: the interface that a Trainer reads, and those for text and images in files.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fsdp/core/data_format.h"
#include "fsdp/job.h"
#include "fsdp/nn/documents.h"
#include "fsdp/nn/variable.h"
#include "fsdp/tokenizer.h"

namespace fsdp {

/// The samples that one rank takes in one forward pass.
struct Samples {
  bool operator==(const Samples&) const = default;
  int64_t size() const { return std::ssize(indices); }

  /// Their numbers in the dataset. A rank that has run out gets none, and must still run the model.
  std::vector<int64_t> indices;
  /// How many samples of the run come before the first, on all ranks together. Key random augmentation by this, and it
  /// is the same on any number of ranks and after a resume.
  int64_t position = 0;
};

/// A micro-batch on the device. It has a row for each sample, unless it is packed.
struct Batch {
  nn::Variable inputs{}, targets{};
  /// Whatever else an objective of your own needs, such as a weight for each target.
  std::map<std::string, nn::Variable> extra{};

  /// Only a packed batch has these two. Its one row holds all of its samples end to end, each of them a document.
  nn::Documents documents{};
  /// This int32 vector lists the places in that row whose target is not kIgnoreTarget.
  nn::Variable target_rows{};

  /// The trainer sets this for Dpo: the reference model's scores.
  nn::Variable reference{};
};

/// A dataset throws this, or any other std::exception, when a sample cannot be read. The trainer then saves the last
/// good step before it fails.
class BadData : public Error {
 public:
  using Error::Error;
};

/// Samples by number. Every rank has the whole dataset, and any rank may be asked for any sample, in any order and
/// more than once. Only the first two functions are needed.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;
  /// Returns the batch of these samples, which must follow from them alone.
  virtual Batch load(nn::Context& context, const Samples& samples) const = 0;

  /// How many terms a sample adds to the loss, such as its tokens. A step's loss is the mean over all of those.
  virtual int64_t count_targets(int64_t /*sample*/) const { return 1; }
  /// Announces the samples that follow the next ones, so that they can be read meanwhile. They may never be loaded.
  virtual void prefetch(const Samples& /*samples*/) const {}
  /// Whether load() can throw BadData. If it cannot, the ranks need not compare notes before each forward pass.
  virtual bool may_fail() const { return true; }

  // The planner chooses a micro-batch by these.

  /// The length of the longest sample, in tokens or whatever else a model's work grows with.
  virtual int64_t max_length() const { return 1; }
  /// Whether the size of a batch follows from the lengths of its own samples. If so, override length() too.
  virtual bool lengths_vary() const { return false; }
  virtual int64_t length(int64_t /*sample*/) const { return max_length(); }
  /// As many samples as keep matmuls efficient and activations small. By default they have about 4096 tokens.
  virtual int64_t usual_micro_batch() const;
  /// Returns a batch for a dry run, of which only the shapes count. By default it loads one sample `rows` times.
  virtual Batch stand_in(nn::Context& context, int64_t rows, int64_t length) const;

  // The log and the run's record use these.

  /// What the targets are, in the plural.
  virtual std::string target_noun() const { return "targets"; }
  /// Describes the samples, as in "47 samples of up to 17 tokens".
  virtual std::string describe() const;
  /// Tells this data from other data, so that a run is not resumed on the wrong one. By default the trainer goes by
  /// the size and the run's first sample, so it does not notice an edit to another one.
  virtual std::string fingerprint() const;
};

/// A sample for next-token prediction. Each target is the token to predict after that input, or kIgnoreTarget.
struct Sequence {
  std::vector<int32_t> inputs, targets;
  /// If given, the sample is documents of these lengths, which share a batch but never see each other.
  std::vector<int64_t> documents{};
};

/// Returns a packed batch of at least one sequence. Its inputs and targets are int32, [1, the sum of their lengths].
Batch pack(nn::Context& context, std::span<const Sequence> sequences);

/// Token sequences by number. It needs size(), max_length() and read(). If the lengths vary and the objective takes
/// packed batches, the trainer packs the sequences, in micro-batches of about equal tokens.
class SequenceDataset : public Dataset {
 public:
  virtual Sequence read(int64_t sample) const = 0;
  int64_t max_length() const override = 0;

  /// These two read the sample. Every rank asks them about all the samples of a step, so override them if that is slow.
  int64_t length(int64_t sample) const override;
  int64_t count_targets(int64_t sample) const override;

  /// Gives each sample a padded row, for a model that knows no documents. Inputs and targets are [samples, length].
  Batch load(nn::Context& context, const Samples& samples) const override;
  bool lengths_vary() const override { return true; }
  std::string target_noun() const override { return "tokens"; }
};

/// Two answers to one prompt. Each begins with the prompt, whose targets are kIgnoreTarget.
struct Preference {
  Sequence chosen, rejected;
};

/// Preferences by number, for Dpo. It needs size(), read_pair() and max_answer_length(). Its batches are always packed,
/// with each chosen answer and then its rejected one as documents.
class PreferenceDataset : public SequenceDataset {
 public:
  virtual Preference read_pair(int64_t sample) const = 0;
  /// The most inputs that an answer has, with its prompt.
  virtual int64_t max_answer_length() const = 0;

  Sequence read(int64_t sample) const final;
  int64_t max_length() const override { return 2 * max_answer_length(); }
  Batch load(nn::Context& context, const Samples& samples) const final;
  bool lengths_vary() const final { return true; }
  std::string target_noun() const override { return "pairs"; }
  std::string describe() const override;
};

namespace data {

struct TextOptions {
  /// The inputs in a sample. Text is cut into pieces of this length, and a longer record loses its end.
  int64_t seq_len = 1024;
  /// By default each file's contents decide.
  std::optional<Format> format{};
  /// For records whose keys are not the usual ones.
  Columns columns{};
};

/// Opens files of text, records or tokens for next-token prediction, as `fsdp train --data` does. Collective.
std::unique_ptr<SequenceDataset> open_text(Job& job, const std::vector<std::filesystem::path>& files,
                                           const Tokenizer& tokenizer, const TextOptions& options = {});
/// Likewise opens records with "chosen" and "rejected". `seq_len` limits each answer with its prompt.
std::unique_ptr<PreferenceDataset> open_preferences(Job& job, const std::vector<std::filesystem::path>& files,
                                                    const Tokenizer& tokenizer, const TextOptions& options = {});

struct ImageOptions {
  /// Images are scaled and cropped to a square of this side. By default they keep an IDX file's size, or get 224.
  std::optional<int64_t> size{};
  /// In training, each image is shifted by up to an eighth of its size.
  bool random_crop = false;
  /// In training, half of the images are mirrored.
  bool random_flip = false;
};

struct Images {
  std::unique_ptr<Dataset> dataset;
  std::vector<std::string> classes;  // The names of the labels, in order.
};

/// Opens a folder of IDX files, or of a folder of images for each class. Inputs are normalised fp32 [samples, height,
/// width, channels], and targets are int32 labels. `seed` keys the augmentation. Collective.
Images open_images(Job& job, const std::filesystem::path& folder, const ImageOptions& options = {}, uint64_t seed = 0);

/// Reads a text file as UTF-8 with line feeds, however an editor saved it. Refuses one of more than `max_bytes`.
std::string read_text(const std::filesystem::path& path, int64_t max_bytes);

}  // namespace data
}  // namespace fsdp
