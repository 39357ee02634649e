#include "data/chat/conventions.h"

#include <algorithm>

#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

// These are the messages of the examples. Some templates insist on ids of nine characters.
constexpr const char* kQuestion = R"({"role": "user", "content": "Question"})";
constexpr const char* kAnswer = R"({"role": "assistant", "content": "Answer"})";
constexpr const char* kSystem = R"({"role": "system", "content": "Rule"})";
constexpr const char* kDeveloper = R"({"role": "developer", "content": "Rule"})";
constexpr const char* kReasonedAnswer = R"({"role": "assistant", "content": "Answer", "reasoning_content": "Why"})";
constexpr const char* kCall = R"({"role": "assistant", "content": "", "tool_calls": [
    {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {"at": "it"}}}]})";
constexpr const char* kReasonedCall =
    R"({"role": "assistant", "content": "", "reasoning_content": "Why", "tool_calls": [
    {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {"at": "it"}}}]})";
constexpr const char* kTwoCalls = R"({"role": "assistant", "content": "", "tool_calls": [
    {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {"at": "it"}}},
    {"id": "call00002", "type": "function", "function": {"name": "look", "arguments": {"at": "that"}}}]})";
constexpr const char* kResult = R"({"role": "tool", "content": "Result", "tool_call_id": "call00001", "name": "look"})";
constexpr const char* kTools = R"([{"type": "function", "function": {"name": "look", "description": "Looks.",
    "parameters": {"type": "object", "properties": {"at": {"type": "string", "description": "What."}},
    "required": ["at"]}}}])";

/// What a template made of an example.
struct Example {
  bool shows(Field::Part part, size_t message) const {
    return transcript && std::ranges::any_of(transcript->pieces, [&](const Transcript::Piece& piece) {
             const auto [its_part, its_message] = fields[piece.field];
             return its_part == part && its_message == message && piece.text.begin < piece.text.end;
           });
  }

  /// Returns what the template wrote from the end of one message's data to the next one's, or to the end of the text.
  std::optional<std::string> after(size_t message) const {
    if (!transcript || !transcript->messages[message]) return {};
    const size_t begin = transcript->messages[message]->end;
    if (message + 1 == transcript->messages.size()) return transcript->skeleton.substr(begin);
    const std::optional<Extent>& next = transcript->messages[message + 1];
    if (!next || next->begin < begin) return {};
    return transcript->skeleton.substr(begin, next->begin - begin);
  }

  /// Returns whether the template wrote `part` between two pieces of a message's data.
  bool has_within(size_t message, std::string_view part) const {
    if (!transcript || !transcript->messages[message]) return false;
    const auto [begin, end] = *transcript->messages[message];
    return transcript->skeleton.substr(begin, end - begin).find(part) != std::string::npos;
  }

  std::optional<Transcript> transcript;
  std::vector<std::pair<Field::Part, size_t>> fields;
  std::string error;
};

class Learner {
 public:
  Learner(const ChatRenderer& renderer, const OrderedJson& variables, const Tokenizer& tokenizer,
          std::string_view eos_token)
      : renderer_(renderer), variables_(variables), tokenizer_(tokenizer), eos_token_(eos_token) {}

  Conventions run() && {
    learn_content_form();
    learn_call_form();
    learn_reasoning_key();
    learn_developer_role();
    learn_prompt();
    learn_answer_ends();
    learn_other_ends();
    return std::move(found_);
  }

 private:
  using Part = Field::Part;

  Example write(std::initializer_list<const char*> messages, Conversation::Ending ending = {}) {
    Chat chat{.variables = variables_};
    for (const char* message : messages) chat.messages.push_back(OrderedJson::parse(message));
    if (needs_tools_ || chat.messages.back().contains("tool_calls") || chat.messages.back()["role"] == "tool") {
      chat.variables["tools"] = OrderedJson::parse(kTools);
    }
    Conversation conversation(renderer_, chat, found_.dialect, budget_);
    Example example;
    try {
      example.transcript = conversation.render(conversation.size(), ending);
    } catch (const Error& error) {
      if (budget_.is_exhausted()) throw;
      example.error = error.what();
    }
    for (const Field& field : conversation.fields()) example.fields.emplace_back(field.part, field.index);
    return example;
  }

  /// Tries both values of two settings, and keeps the first pair that works. If none does, both are left false.
  template <class Works>
  static bool settle(bool& first, bool& second, const Works& works) {
    for (const int choice : {0, 1, 2, 3}) {
      first = choice % 2 == 1;
      second = choice / 2 == 1;
      if (works()) return true;
    }
    return first = second = false;
  }

  void learn_content_form() {
    const auto writes_both = [&] {
      const Example example = write({kQuestion, kAnswer});
      return example.shows(Part::kContent, 0) && example.shows(Part::kContent, 1) && example.after(0);
    };
    if (settle(needs_tools_, found_.dialect.content_as_parts, writes_both)) return;
    const Example example = write({kQuestion, kAnswer});
    require(example.transcript.has_value(), "{}", example.error);
    fail("{} does not write a question and then its answer: it makes {} of them. Give another with --chat-template",
         renderer_.origin(), quote(example.transcript->text.view()));
  }

  void learn_call_form() {
    settle(found_.dialect.arguments_as_text, found_.dialect.null_beside_calls, [&] {
      return write({kQuestion, kCall}).shows(Part::kCallArguments, 1);
    });
  }

  void learn_reasoning_key() {
    for (const char* message : {kReasonedAnswer, kReasonedCall}) {
      for (const char* key : {"reasoning_content", "thinking", "reasoning", "thought", "tool_plan"}) {
        found_.dialect.reasoning_key = key;
        if (write({kQuestion, message}).shows(Part::kReasoning, 1)) return;
      }
    }
    found_.dialect.reasoning_key = Dialect().reasoning_key;
    found_.dialect.reasoning_as_part = true;
    // A template that merely prints its contents would show the list of parts as Python writes it.
    const Example example = write({kQuestion, kReasonedAnswer});
    found_.dialect.reasoning_as_part =
        example.shows(Part::kReasoning, 1) && renderer_.has_literal("thinking") && !example.has_within(1, "type");
  }

  /// Many templates print any role that they are given, though their models have never seen this one.
  void learn_developer_role() {
    found_.dialect.knows_developer = renderer_.has_literal("developer");
    if (!write({kDeveloper, kQuestion, kAnswer}).shows(Part::kContent, 0)) found_.dialect.knows_developer = false;
  }

  /// A prompt may go further than a header, as when it opens the reasoning, or may stop short of it.
  void learn_prompt() {
    const std::optional<std::string> prompt = write({kQuestion}, Conversation::Ending::kPrompt).after(0);
    const std::optional<std::string> bare = write({kQuestion}).after(0);
    ignores_prompt_request_ = prompt == bare;
    if (!prompt || !bare) return;
    if (ignores_prompt_request_) {
      found_.has_prompt = prompts_unasked(*prompt);
      return;
    }
    for (const char* answer : {kAnswer, kReasonedAnswer}) {
      const std::optional<std::string> header = write({kQuestion, answer}).after(0);
      if (header && (header->starts_with(strip_right(*prompt)) || prompt->starts_with(strip_right(*header)))) {
        found_.has_prompt = true;
      }
    }
    const Transcript answered = *write({kQuestion, kAnswer}).transcript;
    const size_t prompt_begin =
        answered.messages[0]->end + (std::ranges::mismatch(*prompt, *bare).in1 - prompt->begin());
    found_.blocks_hold_headers =
        !answered.generation_blocks.empty() && answered.generation_blocks[0].begin <= prompt_begin;
  }

  /// Returns whether what follows every chat is the start of an answer, and not nothing or an end-of-text token.
  bool prompts_unasked(std::string_view after_question) {
    constexpr size_t kTellingBytes = 4;
    const std::string last = write({kQuestion, kAnswer}).after(1).value_or("");
    const std::string continued = write({kQuestion, kAnswer, kQuestion}).after(1).value_or(last);
    const std::string_view ending(std::ranges::mismatch(last, continued).in1, last.end());
    return ending.size() >= kTellingBytes && after_question.ends_with(ending) &&
           write({kQuestion, kAnswer})
               .after(0)
               .value_or("")
               .starts_with(after_question.substr(0, after_question.size() - ending.size() + kTellingBytes));
  }

  bool is_marker(int32_t token) const { return !strip_left(tokenizer_.added_spelling(token)).empty(); }

  std::vector<int32_t> tokens_of_tail(std::string_view tail) const {
    return tokenizer_.encode(tail, Place::kContinued);
  }

  /// Returns the added token that the text starts with, after any white space, or else nothing.
  std::string leading_marker(std::span<const int32_t> tokens) const {
    for (const int32_t token : tokens) {
      if (is_marker(token)) return std::string(tokenizer_.added_spelling(token));
      if (tokenizer_.decode(token).find_first_not_of(" \t\r\n") != std::string_view::npos) break;
    }
    return "";
  }

  struct Ends {
    std::string last, continued;  // Either is empty if there is no such end.
  };

  /// Compares what follows a turn that ends the chat with what follows it when the chat goes on. What the two have in
  /// common is the turn's own. Where they part, one has what ends a whole chat, and the other has the next header.
  Ends compare_tails(std::string_view last, std::string_view continued) const {
    if (tokenizer_.is_bytes()) return compare_spelled_tails(last, continued);
    const std::vector<int32_t> one = tokens_of_tail(last), two = tokens_of_tail(continued);
    const auto [rest_of_one, rest_of_two] = std::ranges::mismatch(one, two);
    Ends apart{leading_marker({rest_of_one, one.end()}), leading_marker({rest_of_two, two.end()})};
    std::vector<std::string> shared;
    for (const int32_t token : std::span(one.begin(), rest_of_one)) {
      if (is_marker(token)) shared.emplace_back(tokenizer_.added_spelling(token));
    }
    if (shared.empty() || (found_.next_role_ends_turn && !apart.continued.empty())) return apart;
    if (std::ranges::count(shared, eos_token_) > 0) return {std::string(eos_token_), std::string(eos_token_)};
    // If a prompt follows every chat, then the start of its header is common to both as well.
    const bool header_follows = ignores_prompt_request_ && !continued.starts_with(strip_right(last));
    const std::string& end = header_follows ? shared.front() : shared.back();
    return {end, end};
  }

  /// Without tokens to go by, the end is all that follows the last turn, or else the first word of that.
  static Ends compare_spelled_tails(std::string_view last, std::string_view continued) {
    last = strip_both(last);
    for (const std::string_view end : {last, last.substr(0, last.find_first_of(" \n"))}) {
      if (strip_left(continued).starts_with(end)) return {std::string(end), std::string(end)};
    }
    return {};
  }

  void add_end(const std::string& end, bool stops) {
    if (end.empty() || std::ranges::count(found_.turn_ends, end) > 0) return;
    found_.turn_ends.push_back(end);
    if (stops) found_.stops.push_back(end);
  }

  bool has_known_end(std::string_view text) const {
    return std::ranges::any_of(found_.turn_ends,
                               [&](const std::string& end) { return text.find(end) != std::string_view::npos; });
  }

  void learn_answer_ends() {
    const std::string last = write({kQuestion, kAnswer}).after(1).value_or("");
    const Ends ends = compare_tails(last, write({kQuestion, kAnswer, kQuestion}).after(1).value_or(last));
    found_.next_role_ends_turn = ends.last.empty();
    require(!ends.last.empty() || !ends.continued.empty(),
            "{} ends an answer with {}, which is not an added token of the model's tokenizer, so the model would "
            "never stop. Write {{{{ eos_token }}}} after each answer in the template, or use --chat-template chatml",
            renderer_.origin(), quote(last));

    // The token that ends an earlier turn may also divide the reasoning from the answer.
    add_end(ends.last, true);
    add_end(ends.continued, !write({kQuestion, kReasonedAnswer}).has_within(1, ends.continued));

    found_.dialect.answer_endings = found_.turn_ends;
    const std::string_view before_end = strip_both(std::string_view(last).substr(0, last.find(ends.last)));
    if (before_end.starts_with('<') && before_end.ends_with('>'))
      found_.dialect.answer_endings.emplace_back(before_end);
  }

  /// A turn may end otherwise if it calls a tool, or if a system message follows it.
  void learn_other_ends() {
    if (const std::optional<std::string> last = write({kQuestion, kCall}).after(1)) {
      const std::string continued = write({kQuestion, kCall, kResult}).after(1).value_or(*last);
      const Ends ends = compare_tails(*last, continued);
      const Example two_calls = write({kQuestion, kTwoCalls});
      if (!has_known_end(*last)) add_end(ends.last, !two_calls.has_within(1, ends.last));
      if (!has_known_end(continued)) add_end(ends.continued, !two_calls.has_within(1, ends.continued));
    }
    const std::optional<std::string> before_system = write({kQuestion, kAnswer, kSystem}).after(1);
    if (before_system && !has_known_end(*before_system)) add_end(leading_marker(tokens_of_tail(*before_system)), false);
  }

  const ChatRenderer& renderer_;
  const OrderedJson& variables_;
  const Tokenizer& tokenizer_;
  std::string_view eos_token_;
  jinja::Budget budget_;
  bool needs_tools_ = false, ignores_prompt_request_ = false;
  Conventions found_;
};

}  // namespace

Conventions learn_conventions(const ChatRenderer& renderer, const OrderedJson& variables, const Tokenizer& tokenizer,
                              std::string_view eos_token) {
  return Learner(renderer, variables, tokenizer, eos_token).run();
}

}  // namespace fsdp::data
