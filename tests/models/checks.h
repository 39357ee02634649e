// What the tests of every language model share: a few short sequences, and a comparison with an fp64 reference.
#pragma once

#include "fsdp/models/model.h"
#include "tests/support/jobs.h"

namespace fsdp::test {

inline constexpr int32_t kVocabulary = 29;
inline constexpr int64_t kLength = 6;

/// The summed loss on one sequence, whose last token is only a target.
using ReferenceLoss = std::function<double(const ExactState& weights, std::span<const int32_t> tokens)>;
using Model = nn::Handle<models::LanguageModel>;

std::vector<int32_t> sequence(int index);

/// Biases and norms too, which would hide mistakes at their usual zeros and ones.
void randomize(Job& job);

/// On sequences `first` to `first + count`.
nn::Variable loss_on(const Model& model, nn::Context& context, int first, int count);

/// Compares each gradient with central differences along a random direction. An error is measured against the
/// gradient's norm, which is the size of a typical slope.
void expect_slopes(const State& grads, const std::function<double(const ExactState&)>& loss, const ExactState& at,
                   double tolerance);

/// Shards the model, and gives each rank two sequences. Compares the loss, and each parameter's gradient as above.
void expect_reference(const Rank& rank, const Model& model, const ReferenceLoss& reference, DType dtype,
                      double tolerance);

/// For a model with some kind of dropout.
void expect_dropout_in_training_only(const Rank& rank, const Model& model, const ReferenceLoss& reference);

int64_t count_parameters(const Model& model);

}  // namespace fsdp::test
