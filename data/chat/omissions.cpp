#include <algorithm>
#include <set>

#include "data/chat/jinja/strings.h"
#include "data/chat/turns.h"
#include "data/tokenizer/unicode.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

size_t visible_bytes(std::string_view text) {
  size_t count = 0;
  for (size_t at = 0; at < text.size();) {
    const auto byte = static_cast<unsigned char>(text[at]);
    const size_t size = byte < 0x80 ? 1 : jinja::character_offset(text.substr(at), 1);
    if (byte < 0x80 ? byte > ' ' : !strip_left(text.substr(at, size)).empty()) count += size;
    at += size;
  }
  return count;
}

/// Says how much of each field a transcript has.
class Coverage {
 public:
  enum class Share : uint8_t { kNone, kSome, kAll };

  Coverage(const Conversation& conversation, const Transcript& transcript)
      : conversation_(conversation), pieces_(conversation.fields().size()) {
    for (const Transcript::Piece& piece : transcript.pieces) {
      if (piece.text.begin < piece.text.end) pieces_[piece.field].push_back(transcript.text_of(piece));
    }
  }

  Share share_of(size_t field) const {
    const std::string_view words = conversation_.fields()[field].words;
    const std::vector<std::string_view>& pieces = pieces_[field];
    const Share otherwise = pieces.empty() ? Share::kNone : Share::kSome;
    if (words.empty()) return pieces.empty() ? Share::kNone : Share::kAll;
    if (!pieces.empty() && pieces[0].size() >= strip_both(words).size()) return Share::kAll;

    // A template may trim white space, and may take out markup that it knows, such as the tags around reasoning.
    const size_t needed = visible_bytes(words);
    size_t kept = 0;
    for (const std::string_view piece : pieces) kept += visible_bytes(piece);
    for (const std::string& markup : conversation_.renderer().markup()) {
      for (size_t at = 0; kept < needed && (at = jinja::find_first(words, markup, at)) != std::string_view::npos;) {
        kept += markup.size();
        at += markup.size();
      }
    }
    return kept >= needed ? Share::kAll : otherwise;
  }

 private:
  const Conversation& conversation_;
  std::vector<std::vector<std::string_view>> pieces_;
};

/// Returns what was left out, and what can be done about it.
std::pair<std::string, std::string_view> explain_omission(const Conversation& conversation, const Field& field,
                                                          Coverage::Share share) {
  using enum Field::Part;
  const size_t number = field.index + 1;
  if (field.part == kTool)
    return {fmt::format("tool {}", number), R"(Describe the tools in a message and remove "tools")"};
  if (field.part == kDocument) return {fmt::format("document {}", number), "Move the documents into a message"};
  if (field.part == kReasoning) {
    return {fmt::format("the reasoning of message {}", number), R"(Remove it, write it into "content" as plain text)"};
  }
  if (field.part != kContent) {
    return {fmt::format("a tool call of message {}", number),
            R"(Write it into "content", or into a message of its own if the template takes one call at a time)"};
  }
  if (share == Coverage::Share::kSome) {
    return {fmt::format("a part of the content of message {}, such as reasoning in tags", number), "Remove that part"};
  }
  return {fmt::format("the content of message {}, whose role is {}", number, conversation.role(field.index)),
          "Move its words into a message that the template writes"};
}

}  // namespace

std::set<size_t> refuse_omissions(Conversation& conversation, const Transcript& transcript) {
  using Share = Coverage::Share;
  const Coverage coverage(conversation, transcript);
  size_t last_answer = 0;
  for (size_t message = 0; message < conversation.size(); ++message) {
    if (conversation.is_answer(message)) last_answer = message;
  }

  std::set<Field::Part> dropped_on_purpose;
  std::set<size_t> shortened;
  for (size_t number = 0; number < conversation.fields().size(); ++number) {
    const Field field = conversation.fields()[number];
    const Share share = field.may_vanish ? Share::kAll : coverage.share_of(number);
    if (share == Share::kAll) continue;
    // An earlier answer loses its reasoning, which may be a part of its content or, beside a tool call, all of it.
    if (!field.words.empty() && conversation.is_answer(field.index) && field.index + 1 < conversation.size()) {
      shortened.insert(field.index);
      if ((share == Share::kSome && field.index < last_answer) || dropped_on_purpose.contains(field.part)) continue;
      const std::optional<Transcript> as_last = conversation.try_render(field.index + 1);
      if (as_last && Coverage(conversation, *as_last).share_of(number) == Share::kAll) {
        dropped_on_purpose.insert(field.part);
        continue;
      }
    }
    const auto [what, remedy] = explain_omission(conversation, field, share);
    fail(
        "{} leaves out {}, so the model would never see it. {}, or give a template that writes it with --chat-template",
        conversation.renderer().origin(), what, remedy);
  }
  return shortened;
}

}  // namespace fsdp::data
