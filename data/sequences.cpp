// Turns token sequences into batches: packed into one row, or padded to a row each.
#include <algorithm>
#include <numeric>

#include "fsdp/core/format.h"
#include "fsdp/core/operations.h"
#include "fsdp/data.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"

namespace fsdp {
namespace {

void check_sequence(const Sequence& sequence) {
  require(!sequence.inputs.empty() && sequence.inputs.size() == sequence.targets.size(),
          "a sequence has {} inputs and {} targets. Give it at least one input, and a target for each",
          sequence.inputs.size(), sequence.targets.size());
  require(sequence.documents.empty() || std::accumulate(sequence.documents.begin(), sequence.documents.end(),
                                                        int64_t{0}) == std::ssize(sequence.inputs),
          "the documents of a sequence do not add up to its {} inputs. Correct their lengths", sequence.inputs.size());
}

}  // namespace

Batch pack(nn::Context& context, std::span<const Sequence> sequences) {
  std::vector<int32_t> inputs, targets, target_rows;
  std::vector<int64_t> lengths;
  for (const Sequence& sequence : sequences) {
    check_sequence(sequence);
    inputs.insert(inputs.end(), sequence.inputs.begin(), sequence.inputs.end());
    targets.insert(targets.end(), sequence.targets.begin(), sequence.targets.end());
    lengths.insert(lengths.end(), sequence.documents.begin(), sequence.documents.end());
    if (sequence.documents.empty()) lengths.push_back(std::ssize(sequence.inputs));
  }
  for (int32_t row = 0; row < std::ssize(targets); ++row) {
    if (targets[row] >= 0) target_rows.push_back(row);
  }
  const Shape shape{1, std::ssize(inputs)};
  return {.inputs = {context, inputs, shape},
          .targets = {context, targets, shape},
          .documents = {context, lengths},
          .target_rows = {context, target_rows, {std::ssize(target_rows)}}};
}

int64_t SequenceDataset::length(int64_t sample) const { return std::ssize(read(sample).inputs); }

int64_t SequenceDataset::count_targets(int64_t sample) const {
  return std::ranges::count_if(read(sample).targets, [](int32_t target) { return target >= 0; });
}

Batch SequenceDataset::load(nn::Context& context, const Samples& samples) const {
  // Few shapes mean few plans for the libraries to make. Attention is causal, so padding at the end affects nothing.
  constexpr int64_t kColumnStep = 32;
  std::vector<Sequence> sequences;
  int64_t longest = 1;
  for (const int64_t sample : samples.indices) {
    check_sequence(sequences.emplace_back(read(sample)));
    require(
        sequences.back().documents.size() <= 1,
        "a sequence has several documents, which a padded row would mix. Give the model's forward an nn::Documents");
    longest = std::max(longest, std::ssize(sequences.back().inputs));
  }
  require(longest <= max_length(), "a sequence has {} inputs, but its dataset's max_length() is {}. Correct that",
          longest, max_length());
  const Shape shape{samples.size(),
                    lengths_vary() ? std::min(round_up(longest, kColumnStep), max_length()) : max_length()};
  std::vector<int32_t> inputs(shape.numel(), 0), targets(shape.numel(), kIgnoreTarget);
  for (int64_t row = 0; row < samples.size(); ++row) {
    std::ranges::copy(sequences[row].inputs, inputs.begin() + row * shape.columns());
    std::ranges::copy(sequences[row].targets, targets.begin() + row * shape.columns());
  }
  return {{context, inputs, shape}, {context, targets, shape}};
}

Sequence PreferenceDataset::read(int64_t sample) const {
  auto [both, rejected] = read_pair(sample);
  check_sequence(both);
  check_sequence(rejected);
  both.documents = {std::ssize(both.inputs), std::ssize(rejected.inputs)};
  both.inputs.insert(both.inputs.end(), rejected.inputs.begin(), rejected.inputs.end());
  both.targets.insert(both.targets.end(), rejected.targets.begin(), rejected.targets.end());
  return std::move(both);
}

Batch PreferenceDataset::load(nn::Context& context, const Samples& samples) const {
  std::vector<Sequence> pairs;
  pairs.reserve(samples.indices.size());
  for (const int64_t sample : samples.indices) pairs.push_back(read(sample));
  if (!pairs.empty()) return pack(context, pairs);
  const std::vector<int32_t> none;
  return {.inputs = {context, none, {0, 1}}, .targets = {context, none, {0, 1}}, .target_rows = {context, none, {0}}};
}

std::string PreferenceDataset::describe() const {
  return fmt::format("{} of answers of up to {} tokens", counted(size(), "pair"), max_answer_length());
}

}  // namespace fsdp
