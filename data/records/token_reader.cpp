#include "data/records/token_reader.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "data/records/cell.h"
#include "data/tokenizer/spec.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

constexpr int32_t kIgnoredLabel = -100;

std::vector<int32_t> take_integers(Fields& record, const char* key, int32_t lowest, int32_t highest) {
  const OrderedJson list = record.take_unpacked(key);
  require(list.is_array(), "{} is not a list. Make it one, with a number for each token", record.spelled(key));
  std::vector<int32_t> integers;
  integers.reserve(list.size());
  for (const OrderedJson& item : list) {
    const double number = number_of(item).value_or(NAN);
    if (number != std::floor(number) || number < lowest || number > highest) {
      fail("{} has {} at index {}. Make it a flat list of whole numbers from {} to {}", record.spelled(key),
           quote(item.dump()), integers.size(), lowest, highest);
    }
    integers.push_back(static_cast<int32_t>(number));
  }
  return integers;
}

/// Returns `absent` for each token if the record lacks the key.
std::vector<int32_t> take_for_each(Fields& record, const char* key, std::vector<int32_t> absent, int32_t lowest = 0,
                                   int32_t highest = 1) {
  if (!record.filled(key)) return absent;
  std::vector<int32_t> values = take_integers(record, key, lowest, highest);
  require(values.size() == absent.size(),
          "{} has a length of {}, and {} of {}. Give one for each token of the whole text, prompt included",
          record.spelled(key), values.size(), record.spelled("input_ids"), absent.size());
  return values;
}

void require_labels_are_ids(std::span<const int32_t> ids, std::span<const int32_t> labels, size_t first_index) {
  const auto fits = [](int32_t label, int32_t id) { return label == kIgnoredLabel || label == id; };
  const auto [label, id] = std::ranges::mismatch(labels, ids, fits);
  if (label == labels.end()) return;
  const bool shifted = ids.size() > 1 && std::ranges::equal(labels.first(labels.size() - 1), ids.subspan(1), fits);
  fail("the label at index {} is {}, and the token there is {}. {}", first_index + (label - labels.begin()), *label,
       *id,
       *label < 0 ? "Mark a token that is no target with -100"
       : shifted  ? "The labels are shifted by one, which training does itself. Give them unshifted"
                  : "A language model learns the tokens themselves, so make each label its token or -100");
}

/// Records that were packed into one would attend to each other.
void refuse_packed(Fields& record, std::span<const int32_t> attention) {
  bool packed = record.filled("seq_lengths") && take_integers(record, "seq_lengths", 0, INT32_MAX).size() > 1;
  const std::vector<int32_t> positions =
      take_for_each(record, "position_ids", std::vector<int32_t>(attention.size()), 0, INT32_MAX);
  for (size_t i = 1; i < positions.size() && record.filled("position_ids"); ++i) {
    packed = packed || (attention[i - 1] == 1 && attention[i] == 1 && positions[i] - 1 != positions[i - 1]);
  }
  require(!packed,
          "the record's 'position_ids' or 'seq_lengths' show several samples packed into one. Give each a record of "
          "its own: training packs them itself");
}

}  // namespace

Sample read_tokens(Fields& record) {
  record.refuse({"loss_mask", "mask", "assistant_mask", "label_mask", "label_ids", "target_ids", "targets"},
                "and it is unclear how that lines up with the tokens. If it is unshifted, name it with --columns "
                "completion_mask=NAME or labels=NAME");
  record.refuse({"decoder_input_ids"}, "which is for a model with an encoder. Join the two lists of tokens");
  const std::vector<int32_t> ids = take_integers(record, "input_ids", 0, kMaxVocabulary - 1);
  const std::vector<int32_t> ones(ids.size(), 1);
  const std::vector<int32_t> labels = take_for_each(record, "labels", ids, kIgnoredLabel, kMaxVocabulary - 1);
  const std::vector<int32_t> completion = take_for_each(record, "completion_mask", ones);
  const std::vector<int32_t> assistant = take_for_each(record, "assistant_masks", ones);
  const std::vector<int32_t> attention = take_for_each(record, "attention_mask", ones);
  refuse_packed(record, attention);

  const size_t first = std::ranges::find(attention, 1) - attention.begin();
  const size_t count = std::ranges::count(attention, 1);
  require(
      std::ranges::equal(std::span(attention).subspan(first, count), std::span(ones).first(count)),
      "'attention_mask' has a 0 between its ones, and only padding at the ends can be left out. Remove those tokens");
  require_labels_are_ids(std::span(ids).subspan(first, count), std::span(labels).subspan(first, count), first);

  Sample sample;
  for (size_t i = first; i < first + count; ++i) {
    sample.tokens.emplace_back(ids[i], i > first && labels[i] == ids[i] && completion[i] == 1 && assistant[i] == 1);
  }
  return sample;
}

}  // namespace fsdp::data
