#include "trainer/text_task.h"

#include <algorithm>
#include <cmath>

#include "collectives/agreement.h"
#include "fsdp/nn/functional.h"
#include "nn/autograd.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"

namespace fsdp::trainer {

TextTask::TextTask(nn::Handle<models::LanguageModel> model, int64_t length) : model_(std::move(model)) {
  require(length <= model_->context(), "--seq-len {} is past the model's context of {}. Give {} or less", length,
          model_->context(), model_->context());
}

PlannableTask::StandIns TextTask::stand_ins() const {
  return [twin = model_->twin()](int64_t samples, int64_t length) {
    return std::make_unique<BlankTextTask>(twin, samples, length);
  };
}

nn::Variable TextTask::loss_on(nn::Context& context, const data::Batch& batch, int64_t columns, const Read& inputs,
                               const Read& targets) const {
  const nn::Variable tokens = collate<int32_t>(context, batch, columns, inputs);
  return loss_of(tokens, collate<int32_t>(context, batch, columns, targets));
}

nn::Variable TextTask::loss_of(const nn::Variable& tokens, const nn::Variable& targets) const {
  return nn::cross_entropy_sum(model_(tokens), targets);
}

nn::Variable BlankTextTask::loss(nn::Context& context, const data::Batch& batch) const {
  const auto unwritten = [&] {
    return make_variable(context, Tensor::empty(context.device(), {batch.size(), length_}, DType::kInt32));
  };
  const nn::Variable tokens = unwritten();
  return loss_of(tokens, unwritten());
}

NextTokenTask::NextTokenTask(nn::Handle<models::LanguageModel> model, data::TokenStream tokens, int64_t length,
                             Tail tail)
    : TextTask(std::move(model), length), tokens_(std::move(tokens)), length_(std::min(length, tokens_.size() - 1)) {
  require(length_ > 0, "{} is too short: a sample needs two tokens, and it has {}. Give it more data", tokens_.name(),
          tokens_.size());
  samples_ = tail == Tail::kPadded ? ceil_div(tokens_.size() - 1, length_) : (tokens_.size() - 1) / length_;
}

int64_t NextTokenTask::targets(int64_t sample) const {
  return std::min(length_, tokens_.size() - 1 - sample * length_);
}

void NextTokenTask::fetch(const data::Batch& batch) const {
  if (std::ranges::all_of(batch.samples, [&](int64_t sample) { return fetched_.contains(sample); })) return;
  fetched_.clear();
  for (const int64_t sample : batch.samples) {
    std::vector<int32_t> tokens(targets(sample) + 1);
    try {
      tokens_.read(sample * length_, tokens, model_->vocabulary());
    } catch (const Error& error) {
      throw BadData(error.what());
    }
    fetched_[sample] = std::move(tokens);
  }
}

nn::Variable NextTokenTask::loss(nn::Context& context, const data::Batch& batch) const {
  const auto shifted_by = [&](int64_t shift, int32_t padding) {
    return [this, shift, padding](int64_t sample, std::span<int32_t> row) {
      std::ranges::fill(row, padding);
      std::copy_n(fetched_.at(sample).begin() + shift, targets(sample), row.begin());
    };
  };
  fetch(batch);
  return loss_on(context, batch, length_, shifted_by(0, 0), shifted_by(1, kIgnoreTarget));
}

void NextTokenTask::check_tokens(Communicator& ranks) const {
  require_agreement(ranks, "the data", tokens_.fingerprint());
  constexpr int64_t kMaxTokensPerRank = int64_t{1} << 28;
  const int64_t share = std::min(ceil_div(tokens_.size(), ranks.size()), kMaxTokensPerRank);
  const int64_t first = std::min(ranks.rank() * share, tokens_.size());
  tokens_.check(first, std::min(share, tokens_.size() - first), model_->vocabulary());
  ranks.barrier("tokens checked");
}

RecordTask::RecordTask(nn::Handle<models::LanguageModel> model, const data::Records& records, int64_t length)
    : TextTask(std::move(model), length),
      records_(records.select([&](int64_t record) { return !records.cut(record, length).empty(); }, records.name())) {
  require(records.size() > 0, "{} has no records. Give it more data", records_.name());
  const int64_t vocabulary = model_->vocabulary();
  for (int64_t sample = 0; sample < samples(); ++sample) {
    const std::span tokens = records_.cut(sample, length);
    const auto outside =
        std::ranges::find_if(tokens, [&](data::MarkedToken token) { return token.id() >= vocabulary; });
    if (outside != tokens.end()) {
      fail("token {} in {} is outside the model's vocabulary of {}. Use a tokenizer that fits the model", outside->id(),
           records_.name(), vocabulary);
    }
    length_ = std::max(length_, std::ssize(tokens) - 1);
  }
  require(length_ > 0,
          "{} has no target within --seq-len {}. Raise that, or give records with a completion or an assistant's turn",
          records_.name(), length);
}

int64_t RecordTask::mean_longest(int64_t samples) const {
  constexpr int64_t kMostRecords = 4096;
  const int64_t count = std::min(records_.size(), kMostRecords);
  std::vector<int64_t> lengths(count);
  for (int64_t i = 0; i < count; ++i) lengths[i] = std::ssize(records_.cut(i * records_.size() / count, length_)) - 1;
  std::ranges::sort(lengths);
  // The chance that all the samples are among the `shortest` records.
  const auto chance = [&](int64_t shortest) {
    return std::pow(static_cast<double>(shortest) / static_cast<double>(count), static_cast<double>(samples));
  };
  double mean = 0;
  for (int64_t i = 0; i < count; ++i) mean += static_cast<double>(lengths[i]) * (chance(i + 1) - chance(i));
  return std::clamp<int64_t>(std::llround(mean), 1, length_);
}

int64_t RecordTask::targets(int64_t sample) const {
  return std::ranges::count_if(records_.cut(sample, length_), &data::MarkedToken::is_target);
}

nn::Variable RecordTask::loss(nn::Context& context, const data::Batch& batch) const {
  // Few shapes mean few plans for the libraries to make. Attention is causal, so padding at the end affects nothing.
  constexpr int64_t kColumnStep = 32;
  int64_t longest = 1;
  for (const int64_t sample : batch.samples) longest = std::max(longest, std::ssize(records_.cut(sample, length_)) - 1);
  const int64_t columns = std::min(round_up(longest, kColumnStep), length_);

  const auto inputs = [&](int64_t sample, std::span<int32_t> row) {
    const std::span tokens = records_.cut(sample, length_);
    for (size_t i = 1; i < tokens.size(); ++i) row[i - 1] = tokens[i - 1].id();
  };
  const auto targets = [&](int64_t sample, std::span<int32_t> row) {
    const std::span tokens = records_.cut(sample, length_);
    std::ranges::fill(row, kIgnoreTarget);
    for (size_t i = 1; i < tokens.size(); ++i) {
      if (tokens[i].is_target()) row[i - 1] = tokens[i].id();
    }
  };
  return loss_on(context, batch, columns, inputs, targets);
}

}  // namespace fsdp::trainer
