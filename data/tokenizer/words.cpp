#include "data/tokenizer/words.h"

#include <span>

#include "runtime/check.h"

namespace fsdp::data {
namespace {

/// Returns the place of a part of some text.
Place place_of(std::string_view part, std::string_view text, Place place) {
  return part.data() == text.data() ? place : Place::kAfterBreak;
}

std::string normalized_by(const Normalizer& step, std::string_view text, Place place, Matcher& matcher) {
  if (text.empty()) return "";
  if (const auto* form = std::get_if<NormalForm>(&step)) return to_normal_form(text, *form);
  if (const auto* prepend = std::get_if<Prepend>(&step)) {
    return std::string(place == Place::kContinued ? "" : prepend->text).append(text);
  }
  const auto& [pattern, content] = std::get<Replace>(step);
  std::string replaced;
  size_t done = 0;
  for (auto match = matcher.find(pattern, text, 0); match; match = matcher.next(pattern, text, *match)) {
    replaced.append(text.substr(done, match->begin - done)).append(content);
    done = match->end;
  }
  return replaced.append(text.substr(done));
}

std::string with_space_marks(const Metaspace& step, std::string_view text, Place place) {
  const bool prepends = step.prepends == Metaspace::Prepends::kAlways
                            ? place != Place::kContinued
                            : step.prepends == Metaspace::Prepends::kFirst && place == Place::kStart;
  std::string marked = prepends && !text.starts_with(' ') && !text.starts_with(step.mark) ? step.mark : "";
  for (const char byte : text) {
    if (byte == ' ') {
      marked += step.mark;
    } else {
      marked += byte;
    }
  }
  return marked;
}

/// Returns whether two neighbouring pieces of a split stay together, given which of them are delimiters.
bool stay_together(Splitter::Behavior behavior, bool first, bool second) {
  switch (behavior) {
    case Splitter::Behavior::kMergedWithPrevious: return !first && second;
    case Splitter::Behavior::kMergedWithNext: return first && !second;
    case Splitter::Behavior::kContiguous: return first == second;
    case Splitter::Behavior::kRemoved:
    case Splitter::Behavior::kIsolated: break;
  }
  return false;
}

void pre_tokenize(std::span<const PreTokenizer> steps, std::string_view text, Place place, Matcher& matcher,
                  const WordCutter::Sink& sink) {
  if (text.empty()) return;
  if (steps.empty()) return sink.word(text);
  if (const auto* metaspace = std::get_if<Metaspace>(&steps.front())) {
    return pre_tokenize(steps.subspan(1), with_space_marks(*metaspace, text, place), place, matcher, sink);
  }
  const auto& split = std::get<Splitter>(steps.front());
  size_t begin = 0, end = 0;  // This piece is waiting for whatever may join it.
  bool ends_in_delimiter = false;
  const auto pass_on = [&] {
    const std::string_view piece = text.substr(begin, end - begin);
    begin = end;
    if (ends_in_delimiter && split.behavior == Splitter::Behavior::kRemoved) return;
    pre_tokenize(steps.subspan(1), piece, place_of(piece, text, place), matcher, sink);
  };
  const auto extend = [&](size_t to, bool is_delimiter) {
    if (!stay_together(split.behavior, ends_in_delimiter, is_delimiter)) pass_on();
    end = to;
    ends_in_delimiter = is_delimiter;
  };
  for (auto match = matcher.find(split.pattern, text, 0); match; match = matcher.next(split.pattern, text, *match)) {
    if (match->begin > end) extend(match->begin, split.invert);
    extend(match->end, !split.invert);
  }
  if (end < text.size()) extend(text.size(), split.invert);
  pass_on();
}

}  // namespace

WordCutter::WordCutter(const TokenizerSpec& spec) : spec_(spec) {
  for (const AddedToken& token : spec.added) {
    (token.normalized ? added_normalized_ : added_).add(spelling_in_text(token), token);
  }
}

std::string WordCutter::spelling_in_text(const AddedToken& token) const {
  Matcher matcher;
  return token.normalized ? normalize(token.content, Place::kStart, matcher) : token.content;
}

std::string WordCutter::normalize(std::string_view text, Place place, Matcher& matcher) const {
  constexpr size_t kMaxGrowth = 64;
  std::string normal(text);
  for (const Normalizer& step : spec_.normalizers) {
    normal = normalized_by(step, normal, place, matcher);
    require(normal.size() <= kMaxGrowth * text.size(), "the tokenizer makes the text over {} times as long",
            kMaxGrowth);
  }
  return normal;
}

void WordCutter::cut(std::string_view text, Place place, const Sink& sink) const {
  Matcher matcher;
  added_.split(text, sink.added_token, [&](std::string_view raw) {
    const Place raw_place = place_of(raw, text, place);
    const std::string normal = normalize(raw, raw_place, matcher);
    added_normalized_.split(normal, sink.added_token, [&](std::string_view rest) {
      pre_tokenize(spec_.pre_tokenizers, rest, place_of(rest, normal, raw_place), matcher, sink);
    });
  });
}

bool WordCutter::is_seam(std::string left, std::string right) const {
  Matcher matcher;
  for (const Normalizer& step : spec_.normalizers) {
    const auto* replace = std::get_if<Replace>(&step);
    if (replace != nullptr && !matcher.is_seam(replace->pattern, left, right)) return false;
    for (std::string* side : {&left, &right}) *side = normalized_by(step, *side, Place::kContinued, matcher);
  }
  for (const PreTokenizer& step : spec_.pre_tokenizers) {
    if (const auto* metaspace = std::get_if<Metaspace>(&step)) {
      for (std::string* side : {&left, &right}) *side = with_space_marks(*metaspace, *side, Place::kContinued);
    } else if (!matcher.is_seam(std::get<Splitter>(step).pattern, left, right)) {
      return false;
    }
  }
  return true;
}

}  // namespace fsdp::data
