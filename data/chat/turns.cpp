#include "data/chat/turns.h"

#include <algorithm>

#include "data/chat/jinja/strings.h"
#include "data/tokenizer/unicode.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

size_t common_length(std::string_view one, std::string_view two) {
  return character_start(two, std::ranges::mismatch(one, two).in2 - two.begin());
}

/// Returns the length of the text through whichever of `ends` comes first in it.
std::optional<size_t> length_through_first(std::string_view text, std::span<const std::string> ends) {
  Extent first{std::string_view::npos, 0};
  for (const std::string& end : ends) {
    if (const size_t at = jinja::find_first(text, end); at < first.begin) first = {at, at + end.size()};
  }
  return first.begin != std::string_view::npos ? std::optional(first.end) : std::nullopt;
}

/// Works in the skeleton, from the first turn to the last.
class TurnFinder {
 public:
  TurnFinder(Conversation& conversation, const Transcript& transcript, const Conventions& conventions)
      : conversation_(conversation), whole_(transcript), skeleton_(transcript.skeleton), conventions_(conventions) {}

  std::vector<Turn> run() {
    std::vector<Turn> turns;
    bool runs_on = false;
    for (size_t message = 0; message < conversation_.size(); ++message) {
      if (conversation_.is_answer(message)) {
        const size_t begin = find_begin(message);
        if (runs_on) turns.back().text.end = whole_.text_offset(begin);
        const std::optional<size_t> end = find_end(message, begin);
        runs_on = !end;
        done_ = end.value_or(std::max(begin, whole_.messages[message].value_or(Extent()).end));
        turns.push_back({message, {whole_.text_offset(begin), whole_.text_offset(done_)}});
      }
      move_anchor(message);
    }
    return turns;
  }

 private:
  using Ending = Conversation::Ending;

  [[noreturn]] void refuse(size_t message, std::string_view why) const {
    fail(
        "the targets of message {} cannot be found for certain, since {} {}. Write the chat as a prompt and a "
        "completion, or give another template with --chat-template",
        message + 1, conversation_.renderer().origin(), why);
  }

  size_t anchor_end() const { return anchor_ ? whole_.messages[*anchor_]->end : 0; }

  /// Templates move system messages to the start of the text, or into the last user's turn. Those are poor anchors.
  void move_anchor(size_t message) {
    const std::optional<Extent>& extent = whole_.messages[message];
    const bool is_instruction = conversation_.role(message) == "system" || conversation_.role(message) == "developer";
    const bool answer_follows = message + 1 < conversation_.size() && conversation_.is_answer(message + 1);
    if (extent && extent->end > anchor_end() && (!is_instruction || answer_follows)) anchor_ = message;
  }

  /// Returns the first generation block with that edge at or after `place`, or null.
  const Extent* next_block(size_t Extent::*edge, size_t place) const {
    const auto found = std::ranges::lower_bound(whole_.generation_blocks, place, {}, edge);
    return found == whole_.generation_blocks.end() || conventions_.blocks_hold_headers ? nullptr : &*found;
  }

  /// Returns the place of the first anchor from `place` on that is not the message's own.
  size_t next_foreign_anchor(size_t message, size_t place) const {
    auto piece = std::ranges::lower_bound(whole_.pieces, place, {}, &Transcript::Piece::place);
    for (; piece != whole_.pieces.end(); ++piece) {
      const Field& field = conversation_.fields()[piece->field];
      if (piece->is_anchor && (!field.in_message() || field.index != message)) return piece->place;
    }
    return skeleton_.size();
  }

  size_t find_begin(size_t message) {
    const std::optional<Extent>& own = whole_.messages[message];
    const size_t from = anchor_end(), earliest = std::max(from, done_);
    const size_t until = own ? own->begin : next_foreign_anchor(message, earliest);
    if (until < earliest) refuse(message, "writes it out of order");
    const Extent* block = next_block(&Extent::begin, earliest);
    if (block != nullptr && block->begin <= until) return block->begin;

    // Like gaps have like headers, so a long chat needs no more renderings than a short one.
    const std::string_view gap = skeleton_.substr(from, until - from);
    const auto [known, is_new] = header_lengths_.try_emplace({message > 0 ? conversation_.role(message - 1) : "", gap});
    if (is_new) known->second = header_length(message, gap);
    return std::max(from + known->second, done_);
  }

  /// Renders the messages before this one, and returns what is written from the anchor up to an answer's data.
  std::optional<std::string> lead_in(size_t message, Ending ending) {
    const std::optional<Transcript> start = conversation_.try_render(message, ending);
    if (!start || (anchor_ && !start->messages[*anchor_])) return {};
    const size_t begin = anchor_ ? start->messages[*anchor_]->end : 0;
    if (ending != Ending::kPlainAnswer) return start->skeleton.substr(begin);
    const std::optional<Extent>& answer = start->messages[message];
    if (!answer || answer->begin < begin) return {};
    return start->skeleton.substr(begin, answer->begin - begin);
  }

  /// `gap` runs from the anchor to the message's data. Returns how much of it the model is given and does not generate.
  size_t header_length(size_t message, std::string_view gap) {
    const std::optional<std::string> prompt = lead_in(message, Ending::kPrompt);
    const size_t supplied = prompt ? common_length(*prompt, gap) : 0;
    if (prompt && conventions_.has_prompt) {
      if (supplied == prompt->size() || supplied == gap.size()) return supplied;
      // The two may part within the prompt itself, as when it opens reasoning that an earlier turn has lost. If they
      // part before it, then the template ends the previous message in two ways, and the prompt shows nothing.
      const std::optional<std::string> bare = lead_in(message, Ending::kNone);
      if (bare && (bare == prompt || supplied >= common_length(*bare, *prompt))) return supplied;
    }
    // Without a prompt to go by, the header is what would come before the words of a plain answer.
    const std::optional<std::string> header = lead_in(message, Ending::kPlainAnswer);
    const size_t shared = header ? common_length(*header, gap) : 0;
    const bool whole_header = header && shared >= strip_right(*header).size();
    // A tool call may have only the start of that header, but it must at least come after the previous message's end.
    if (!whole_header && !(prompt && supplied == prompt->size() && shared > supplied)) {
      refuse(message, "does not start it as it starts an answer");
    }
    return prompt && strip_right(*prompt) == strip_right(*header) ? supplied : shared;
  }

  /// Returns nothing if the turn runs on into the next message, which is then the assistant's too.
  std::optional<size_t> find_end(size_t message, size_t begin) const {
    const size_t from = std::max(begin, whole_.messages[message].value_or(Extent()).end);
    const size_t limit = next_foreign_anchor(message, begin);
    if (limit < from) refuse(message, "writes another message in the middle of it");
    const std::string_view tail = skeleton_.substr(from, limit - from);
    for (const auto* ends : {&conventions_.stops, &conventions_.turn_ends}) {
      const std::optional<size_t> length = length_through_first(tail, *ends);
      if (!length) continue;
      // A generation block may go on, as to the token that ends a whole chat.
      const Extent* block = next_block(&Extent::end, from + *length);
      const bool goes_on = block != nullptr && block->begin < from + *length && block->end <= limit;
      return from + (goes_on ? strip_right(tail.substr(0, block->end - from)).size() : *length);
    }
    if (message + 1 < conversation_.size() && conversation_.is_answer(message + 1)) return {};
    if (message + 1 == conversation_.size() && conventions_.next_role_ends_turn) return from + strip_right(tail).size();
    refuse(message, "ends it with no token that ends a turn");
  }

  Conversation& conversation_;
  const Transcript& whole_;
  std::string_view skeleton_;
  const Conventions& conventions_;
  std::optional<size_t> anchor_;  // Of the messages so far, this one's data is the last in the text.
  size_t done_ = 0;               // The previous turn ends here.
  std::map<std::pair<std::string_view, std::string_view>, size_t> header_lengths_;  // By previous role and by gap.
};

}  // namespace

std::vector<Turn> find_turns(Conversation& conversation, const Transcript& transcript, const Conventions& conventions) {
  return TurnFinder(conversation, transcript, conventions).run();
}

}  // namespace fsdp::data
