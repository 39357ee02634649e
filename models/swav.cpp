#include "fsdp/models/swav.h"

#include <algorithm>

#include "fsdp/nn/clustering.h"
#include "models/check.h"

namespace fsdp::models {
namespace {

void check_loss_options(const Shape& scores, const SwavLossOptions& options) {
  require(options.crops >= 2 && !options.assigned_crops.empty(),
          "the SwAV loss needs at least 2 crops and 1 that is assigned, not {} and {}", options.crops,
          options.assigned_crops.size());
  for (const int64_t crop : options.assigned_crops) {
    require(crop >= 0 && crop < options.crops, "the SwAV loss cannot assign crop {}. Its crops are 0 to {}", crop,
            options.crops - 1);
  }
  require(scores.dims() == 2 && scores[0] % options.crops == 0,
          "the SwAV loss needs scores of [{} crops * samples, prototypes], not {}. Set its count of crops",
          options.crops, to_string(scores));
}

}  // namespace

SwavHead::SwavHead(int64_t features, const SwavHeadOptions& options) {
  const int64_t hidden = options.hidden == 0 ? features : options.hidden;
  require(std::min({features, hidden, options.embedding, options.prototypes}) >= 1,
          "a SwAV head needs positive sizes, not {} features, {} hidden, an embedding of {} and {} prototypes",
          features, hidden, options.embedding, options.prototypes);
  projection_ = add_module<nn::Sequential>("projection_head", nn::make<nn::Linear>(features, hidden),
                                           nn::make<nn::Relu>(), nn::make<nn::Linear>(hidden, options.embedding));
  prototypes_ =
      add_module<nn::Linear>("prototypes", options.embedding, options.prototypes, nn::LinearOptions{.bias = false});
}

nn::Variable SwavHead::forward(const nn::Variable& features) const {
  return prototypes_(nn::l2_normalize(projection_(features)));
}

void SwavHead::shard(nn::JobContext& context, const nn::ShardOptions& options) {
  nn::ShardOptions unflattened = options;
  unflattened.flatten = false;
  nn::fully_shard(prototypes_, context, unflattened);
  nn::fully_shard(*this, context, options);
}

void SwavHead::normalize_prototypes(nn::JobContext& /*context*/) const {
  const nn::Parameter& weight = prototypes_->weight;
  require(weight.sharded(), "the prototypes have no values yet. Shard the model first");
  const nn::FullParams whole = nn::summon_full_params(prototypes_);
  whole[weight].assign(nn::l2_normalize(whole[weight]));
}

void SwavHead::drop_prototype_gradients(nn::JobContext& /*context*/) const {
  require(prototypes_->weight.sharded(), "the prototypes have no gradients yet. Shard the model first");
  prototypes_->weight.drop_gradient();
}

Swav::Swav(const RegNetOptions& trunk_options, const SwavHeadOptions& head_options)
    : trunk(add_module<RegNet>("trunk", trunk_options)),
      head(add_module<SwavHead>("head", trunk->features(), head_options)) {}

nn::Variable Swav::forward(const std::vector<nn::Variable>& batches) const {
  require(!batches.empty(), "SwAV needs at least one batch of crops");
  nn::Variable features = trunk(batches.front());
  for (size_t i = 1; i < batches.size(); ++i) features = nn::concatenate(features, trunk(batches[i]));
  return head(features);
}

void Swav::shard(nn::JobContext& context, const nn::ShardOptions& options) {
  trunk->shard(context, options);
  head->shard(context, options);
  nn::fully_shard(*this, context, options);
}

nn::Variable swav_loss_sum(const nn::Variable& scores, const nn::Group& group, const SwavLossOptions& options) {
  check_loss_options(scores.shape(), options);
  const int64_t samples = scores.shape()[0] / options.crops;
  const nn::Variable wide = nn::cast(scores, DType::kFloat32);
  const auto scores_of = [&](int64_t crop) { return nn::slice(wide, crop * samples, samples); };
  nn::Variable total;
  for (const int64_t assigned : options.assigned_crops) {
    const nn::Variable targets = nn::log_sinkhorn(scores_of(assigned), options.epsilon, options.iterations, group);
    for (int64_t crop = 0; crop < options.crops; ++crop) {
      if (crop == assigned) continue;
      const nn::Variable loss = nn::soft_cross_entropy_sum(scores_of(crop), targets, options.temperature);
      total = total.defined() ? total + loss : loss;
    }
  }
  return total * (1 / static_cast<float>(std::ssize(options.assigned_crops) * (options.crops - 1)));
}

}  // namespace fsdp::models
