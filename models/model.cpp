#include "fsdp/models/model.h"

#include <algorithm>
#include <utility>

#include "fsdp/nn/modes.h"
#include "models/check.h"

namespace fsdp::models {
namespace {

nn::Variable count_targets(const nn::Targets& targets) {
  const nn::Variable ids = nn::reshape(targets.ids, {targets.ids.shape().numel()});
  return nn::sum(nn::cast((targets.rows.defined() ? nn::gather(ids, 0, targets.rows) : ids) >= 0, DType::kFloat32));
}

}  // namespace

void Stack::shard(nn::JobContext& context, const nn::ShardOptions& options) {
  nn::ShardOptions last = options;
  if (keeps_last_block_) last.reshard_after_forward = false;
  for (nn::Module* block : blocks_) nn::fully_shard(*block, context, block == blocks_.back() ? last : options);
  for (nn::Module* module : other_units_) nn::fully_shard(*module, context, options);
  nn::fully_shard(*this, context, options);
}

void Past::rewind(int64_t tokens) {
  if (tokens >= length) return;
  if (std::ranges::any_of(layers, [](const Layer& layer) { return layer.delta_net.has_value(); })) {
    *this = {};
    return;
  }
  for (Layer& layer : layers) layer.attention.truncate(tokens);
  length = tokens;
}

nn::Variable LanguageModel::forward(const nn::Variable& tokens, const nn::Documents& documents) const {
  check_call(tokens, documents);
  return head_(hidden_states(tokens, documents, nullptr).states);
}

Loss LanguageModel::forward(const nn::Variable& tokens, const nn::Documents& documents, const nn::Targets& targets,
                            nn::LossTiming timing) const {
  check_call(tokens, documents);
  Hidden hidden = hidden_states(tokens, documents, nullptr);
  nn::HeadOptions options{.timing = timing};
  if (hidden.penalty.defined() || !hidden.metrics.empty()) {
    const nn::Variable count = count_targets(targets);
    if (hidden.penalty.defined()) options.penalty = hidden.penalty * count;
    for (auto& [name, metric] : hidden.metrics) metric = nn::detach(metric) * count;
  }
  return {head_(hidden.states, targets, options), std::move(hidden.metrics)};
}

nn::Variable LanguageModel::forward(const nn::Variable& tokens, const nn::Documents& documents,
                                    const nn::Targets& targets, nn::EachTarget unreduced) const {
  check_call(tokens, documents);
  return head_(hidden_states(tokens, documents, nullptr).states, targets, unreduced);
}

nn::Variable LanguageModel::forward(const nn::Variable& tokens, Past* past) const {
  check_call(tokens, {});
  require(past != nullptr && tokens.shape()[1] > 0, "the model needs a Past, and at least one token to add to it");
  const int64_t length = past->length + tokens.shape()[1];
  require(length <= context() && (past->length == 0 || continues(past->length, length)),
          "the model cannot go on from {} tokens to {}. Start again with an empty Past, and at most {} tokens",
          past->length, length, context());
  const nn::Variable states = hidden_states(tokens, {}, past).states;
  past->length = length;
  return head_(nn::slice(states, tokens.shape()[1] - 1, 1, /*dim=*/1));
}

void LanguageModel::add_head(const nn::Handle<nn::Embedding>& embedding, bool tied, Init init,
                             const std::string& name) {
  if (tied) {
    head_ = add_module<nn::Linear>(name, embedding->weight);
    return;
  }
  const Shape& shape = embedding->weight.shape();
  head_ = add_module<nn::Linear>(name, shape[1], shape[0], nn::LinearOptions{.bias = false, .init = init});
  make_own_unit(embedding);
  make_own_unit(head_);
}

void LanguageModel::check_call(const nn::Variable& tokens, const nn::Documents& documents) const {
  require(static_cast<bool>(head_), "the language model has no head. Call add_head in its constructor");
  const Shape& shape = tokens.shape();
  if (!documents.defined()) {
    require(shape.dims() == 2 && shape[1] <= context(),
            "the model takes tokens as [batch, length], with a length of at most {}, not {}", context(),
            to_string(shape));
    return;
  }
  require(shape == documents.ids().shape(),
          "the model has tokens of {}, but documents for {}. Give those of the tokens", to_string(shape),
          to_string(documents.ids().shape()));
  require(documents.longest() <= context(), "the model takes documents of at most {} tokens, not {}", context(),
          documents.longest());
}

std::vector<float> Predictor::next_logits(std::span<const int32_t> tokens) {
  require(!tokens.empty(), "a Predictor needs at least one token to go on from");
  tokens = tokens.last(std::min(std::ssize(tokens), model_->context()));
  // The last token is always read, since its logits were not kept. If the model throws, nothing stays remembered.
  const int64_t shared = std::ranges::mismatch(tokens.first(tokens.size() - 1), read_).in1 - tokens.begin();
  Past past = std::exchange(past_, {});
  if (!model_->continues(past.length, std::ssize(tokens))) past = {};
  past.rewind(shared);

  const nn::NoGrad no_grad(context_);
  const std::span fresh = tokens.subspan(past.length);
  std::vector<float> logits = model_(nn::Variable(context_, fresh, {1, std::ssize(fresh)}), &past).to_vector();
  past_ = std::move(past);
  read_.assign(tokens.begin(), tokens.end());
  return logits;
}

}  // namespace fsdp::models
