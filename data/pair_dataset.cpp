#include "data/pair_dataset.h"

#include <algorithm>

#include "data/text_datasets.h"
#include "runtime/check.h"

namespace fsdp::data {

PairDataset::PairDataset(const Pairs& pairs, int64_t length, int64_t vocabulary, const Logger& log)
    : answers_(pairs.answers), cut_length_(length) {
  const Records& all = pairs.answers;
  const auto has_target = [&](int64_t answer) { return !all.cut(answer, length).empty(); };
  answers_ = all.select([&](int64_t answer) { return has_target(answer) && has_target(answer ^ 1); }, all.name());
  require(size() > 0,
          "{} has no pair whose answers both have a target within --seq-len {}. Raise that if the model's context "
          "allows, or give shorter prompts",
          all.name(), length);
  int64_t cut = 0, longest = 0, alike = 0;
  for (int64_t answer = 0; answer < answers_.size(); ++answer) {
    require_within_vocabulary(answers_.cut(answer, length), vocabulary, all.name());
    const int64_t needed = std::ssize(answers_.cut(answer, std::ssize(answers_[answer]))) - 1;
    cut += needed > length ? 1 : 0;
    longest = std::max(longest, needed);
    if (answer % 2 == 0 && std::ranges::equal(answers_.cut(answer, length), answers_.cut(answer + 1, length), {},
                                              &MarkedToken::id, &MarkedToken::id)) {
      ++alike;
    }
    answer_length_ = std::max(answer_length_, inputs_of(answer));
    pair_length_ = std::max(pair_length_, inputs_of(answer) + inputs_of(answer ^ 1));
  }
  if (cut > 0) {
    log.warn(fmt::format("{} of the {} answers in {} are cut to --seq-len {}. The longest needs {}", cut,
                         answers_.size(), all.name(), length, longest));
  }
  if (alike > 0) {
    log.warn(fmt::format("{} of the {} pairs in {} have the same two answers within --seq-len {}, and teach nothing",
                         alike, size(), all.name(), length));
  }
  if (const int64_t skipped = all.size() / 2 - size(); skipped > 0) {
    log.warn(fmt::format("{} of the {} pairs in {} have an answer with no target within --seq-len {}, and are skipped",
                         skipped, all.size() / 2, all.name(), length));
  }
}

Preference PairDataset::read_pair(int64_t sample) const {
  return {to_sequence(answers_.cut(2 * sample, cut_length_)), to_sequence(answers_.cut(2 * sample + 1, cut_length_))};
}

}  // namespace fsdp::data
