#include "data/text_datasets.h"

#include <algorithm>

#include "collectives/agreement.h"
#include "data/records/preferences.h"
#include "fsdp/core/format.h"
#include "fsdp/core/operations.h"
#include "nn/autograd.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"

namespace fsdp::data {

Batch TextDataset::stand_in(nn::Context& context, int64_t rows, int64_t length) const {
  const auto unwritten = [&] {
    return make_variable(context, Tensor::empty(context.device(), {rows, length}, DType::kInt32));
  };
  return {unwritten(), unwritten()};
}

std::string TextDataset::describe() const {
  return fmt::format("{} of up to {} tokens", counted(size(), "sample"), length_);
}

std::string TextDataset::fingerprint() const { return fmt::format("{}, from {}", describe(), identity); }

StreamDataset::StreamDataset(TokenStream tokens, int64_t length, int64_t vocabulary, Tail tail)
    : TextDataset(std::min(length, tokens.size() - 1)), tokens_(std::move(tokens)), vocabulary_(vocabulary) {
  require(length_ > 0, "{} is too short: a sample needs two tokens, and it has {}. Give it more data", tokens_.name(),
          tokens_.size());
  samples_ = tail == Tail::kPadded ? ceil_div(tokens_.size() - 1, length_) : (tokens_.size() - 1) / length_;
}

Sequence StreamDataset::read(int64_t sample) const {
  std::vector<int32_t> tokens(length(sample) + 1);
  try {
    tokens_.read(sample * length_, tokens, vocabulary_);
  } catch (const Error& error) {
    throw BadData(error.what());
  }
  return {{tokens.begin(), tokens.end() - 1}, {tokens.begin() + 1, tokens.end()}};
}

void StreamDataset::check_tokens(Communicator& ranks) const {
  require_agreement(ranks, "the data", tokens_.fingerprint());
  constexpr int64_t kMaxTokensPerRank = int64_t{1} << 28;
  const int64_t share = std::min(ceil_div(tokens_.size(), ranks.size()), kMaxTokensPerRank);
  const int64_t first = std::min(ranks.rank() * share, tokens_.size());
  tokens_.check(first, std::min(share, tokens_.size() - first), vocabulary_);
  ranks.barrier("tokens checked");
}

RecordDataset::RecordDataset(const Records& records, int64_t length, int64_t vocabulary)
    : TextDataset(0),
      records_(records.select([&](int64_t record) { return !records.cut(record, length).empty(); }, records.name())) {
  require(records.size() > 0, "{} has no records. Give it more data", records_.name());
  for (int64_t sample = 0; sample < records_.size(); ++sample) {
    const std::span tokens = records_.cut(sample, length);
    require_within_vocabulary(tokens, vocabulary, records_.name());
    length_ = std::max(length_, std::ssize(tokens) - 1);
  }
  require(length_ > 0,
          "{} has no target within --seq-len {}. Raise that if the model's context allows, or give shorter prompts, "
          "each with a completion or an assistant's turn",
          records_.name(), length);
}

int64_t RecordDataset::count_targets(int64_t sample) const {
  return std::ranges::count_if(records_.cut(sample, length_), &MarkedToken::is_target);
}

Sequence RecordDataset::read(int64_t sample) const { return to_sequence(records_.cut(sample, length_)); }

void require_within_vocabulary(std::span<const MarkedToken> record, int64_t vocabulary, const std::string& data) {
  const auto outside = std::ranges::find_if(record, [&](MarkedToken token) { return token.id() >= vocabulary; });
  if (outside == record.end()) return;
  fail("token {} in {} is outside the model's vocabulary of {}. Use a tokenizer that fits the model", outside->id(),
       data, vocabulary);
}

Sequence to_sequence(std::span<const MarkedToken> tokens) {
  Sequence sequence;
  for (size_t i = 1; i < tokens.size(); ++i) {
    sequence.inputs.push_back(tokens[i - 1].id());
    sequence.targets.push_back(tokens[i].is_target() ? tokens[i].id() : kIgnoreTarget);
  }
  return sequence;
}

std::unique_ptr<TextDataset> make_text_dataset(const Data& data, int64_t length, int64_t vocabulary,
                                               StreamDataset::Tail tail, Communicator& ranks, const Logger& log) {
  if (const auto* pairs = std::get_if<Pairs>(&data)) {
    fail("{} holds preferences, which only DPO trains on and validates with. {}", pairs->name(), kChosenAlone);
  }
  if (const auto* records = std::get_if<Records>(&data)) {
    auto dataset = std::make_unique<RecordDataset>(*records, length, vocabulary);
    if (const std::string losses = records->describe_losses(length); !losses.empty()) log.warn(losses);
    return dataset;
  }
  auto dataset = std::make_unique<StreamDataset>(std::get<TokenStream>(data), length, vocabulary, tail);
  dataset->check_tokens(ranks);
  return dataset;
}

}  // namespace fsdp::data
