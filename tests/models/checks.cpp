#include "tests/models/checks.h"

#include <cmath>
#include <numeric>

#include "fsdp/nn/functional.h"
#include "runtime/hash.h"

namespace fsdp::test {
namespace {

double total(const ReferenceLoss& reference, const ExactState& weights, int first, int count) {
  double loss = 0;
  for (int index = first; index < first + count; ++index) loss += reference(weights, sequence(index));
  return loss;
}

}  // namespace

std::vector<int32_t> sequence(int index) { return random_ids(kLength + 1, kVocabulary, index); }

void randomize(Job& job) {
  StateDict state;
  for (const ShardMetadata::Shard& shard : job.shard_metadata().shards) {
    for (const ShardMetadata::Member& each : shard.members) {
      state[each.name] = {each.shape, random_floats(each.shape.numel(), derive_key(0, each.name), 0.4F)};
    }
  }
  job.load_state_dict(state, StateOf::kModel, Strictness::kLenient);
}

nn::Variable loss_on(const Model& model, nn::Context& context, int first, int count) {
  std::vector<int32_t> inputs, targets;
  for (int index = first; index < first + count; ++index) {
    const std::vector<int32_t> tokens = sequence(index);
    inputs.insert(inputs.end(), tokens.begin(), tokens.end() - 1);
    targets.insert(targets.end(), tokens.begin() + 1, tokens.end());
  }
  const Shape shape{count, kLength};
  return nn::cross_entropy_sum(model(nn::Variable(context, inputs, shape)), {context, targets, shape});
}

void expect_slopes(const State& grads, const std::function<double(const ExactState&)>& loss, const ExactState& at,
                   double tolerance) {
  for (const auto& entry : grads) {
    constexpr double kStep = 1e-6;
    const std::vector<float>& grad = entry.second;
    const std::vector<float> direction = random_floats(std::ssize(grad), derive_key(1, entry.first));
    const auto moved_by = [&](double step) {
      ExactState moved = at;
      for (size_t i = 0; i < grad.size(); ++i) moved[entry.first][i] += step * direction[i];
      return loss(moved);
    };
    const double norm = std::sqrt(std::inner_product(grad.begin(), grad.end(), grad.begin(), 0.0));
    EXPECT_NEAR(std::inner_product(grad.begin(), grad.end(), direction.begin(), 0.0),
                (moved_by(kStep) - moved_by(-kStep)) / (2 * kStep), tolerance * norm)
        << entry.first;
  }
}

void expect_reference(const Rank& rank, const Model& model, const ReferenceLoss& reference, DType dtype,
                      double tolerance) {
  Job job = open_job(rank, {.sum_gradients = 1});
  nn::JobContext context(job);
  model->shard(context, {{dtype}});
  randomize(job);
  const nn::Variable loss = loss_on(model, context, 2 * rank.index(), 2);
  loss.backward();
  const ExactState weights = widen(weights_of(job));
  const State grads = gradients_of(job);
  EXPECT_NEAR(loss.item() / total(reference, weights, 2 * rank.index(), 2), 1, tolerance / 10);
  if (rank.index() != 0) return;

  EXPECT_EQ(grads.size(), model->parameters().size());
  const auto exact_loss = [&](const ExactState& moved) { return total(reference, moved, 0, 2 * rank.size()); };
  expect_slopes(grads, exact_loss, weights, tolerance);
}

void expect_dropout_in_training_only(const Rank& rank, const Model& model, const ReferenceLoss& reference) {
  Job job = open_job(rank);
  nn::JobContext context(job);
  model->shard(context, {});
  randomize(job);
  const double exact = total(reference, widen(weights_of(job)), 0, 2);
  const float first = loss_on(model, context, 0, 2).item();
  EXPECT_GT(std::abs(first - exact), 1e-3);
  EXPECT_NE(loss_on(model, context, 0, 2).item(), first);
  model->eval();
  EXPECT_NEAR(loss_on(model, context, 0, 2).item(), exact, 1e-4);
}

int64_t count_parameters(const Model& model) {
  int64_t count = 0;
  for (const nn::Parameter& parameter : model->parameters()) count += parameter.shape().numel();
  return count;
}

}  // namespace fsdp::test
