#include "fsdp/tools.h"
#include "runtime/check.h"
#include "trainer/text_model.h"

namespace fsdp {

struct TokenizedData::State {
  const data::TokenStream& stream() const {
    require(std::holds_alternative<data::TokenStream>(tokens), "the data is records, not a stream. Use read_record");
    return std::get<data::TokenStream>(tokens);
  }

  data::Data tokens;
  mutable data::ModelTokenizer model;  // It parses its files at their first use.
};

TokenizedData::TokenizedData(Job& job, const Inputs& inputs) {
  const JobState& state = JobAccess::state(job);
  trainer::TextModel declared(
      models::ModelSource::find(job, inputs.model,
                                {.needs = models::Needs::kTokenizer, .check = models::require_supported}),
      inputs, state.log());
  data::Data tokens = declared.open_data(state, inputs.data).data;
  state_ = std::make_shared<State>(State{std::move(tokens), std::move(declared.text)});
}

std::optional<int64_t> TokenizedData::records() const {
  const data::Records* all = data::records_of(state_->tokens);
  return all != nullptr ? std::optional(all->size()) : std::nullopt;
}

bool TokenizedData::has_preferences() const { return std::holds_alternative<data::Pairs>(state_->tokens); }

int64_t TokenizedData::stream_size() const { return state_->stream().size(); }

std::vector<int32_t> TokenizedData::read_stream(int64_t first, int64_t count) const {
  require(first >= 0 && count >= 0 && count <= stream_size() - first,
          "{} tokens from {} on were asked for. Stay within the stream's {}", count, first, stream_size());
  std::vector<int32_t> tokens(count);
  state_->stream().read(first, tokens, data::kMaxVocabulary);
  return tokens;
}

TokenizedData::Record TokenizedData::read_record(int64_t index) const {
  require(index >= 0 && index < records().value_or(0), "there is no record {}. The data has {}", index,
          records().value_or(0));
  Record record;
  for (const data::MarkedToken token : (*data::records_of(state_->tokens))[index]) {
    record.input_ids.push_back(token.id());
    record.labels.push_back(token.is_target() ? token.id() : kIgnoreTarget);
  }
  return record;
}

std::string TokenizedData::decode(int32_t token) const { return std::string(state_->model.tokenizer().decode(token)); }

}  // namespace fsdp
