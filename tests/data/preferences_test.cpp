// The shapes in which preference datasets are published.
#include <fmt/core.h>

#include "data/records/fields.h"
#include "data/records/record_reader.h"
#include "tests/support/expect.h"

namespace fsdp::data {
namespace {

/// Returns a completion as "prompt>completion", and a chat as its turns, with a > before those that are learnt.
std::string show_answer(const RecordContents& answer) {
  if (answer.kind == RecordContents::Kind::kCompletion) return answer.prompt + ">" + answer.completion;
  std::string shown;
  for (size_t i = 0; i < answer.chat.messages.size(); ++i) {
    const OrderedJson& message = answer.chat.messages[i];
    const bool learnt = message["role"] == "assistant" && !answer.chat.untrained.contains(i);
    shown += fmt::format("{}[{}]", learnt ? ">" : "", message["content"].get<std::string>());
  }
  return shown;
}

std::string show_pair(const std::string& line, const Columns& columns = {}) {
  const RecordContents pair = read_record(parse_ordered_json(line, "the line"), check_columns(columns), "");
  return show_answer(pair) + (pair.rejected ? " over " + show_answer(*pair.rejected) : "");
}

/// Returns the JSON of turns that begin with the user's, or with the assistant's if the first word is null.
std::string turns(std::initializer_list<const char*> words) {
  OrderedJson messages = OrderedJson::array();
  for (size_t i = 0; const char* word : words) {
    if (const char* role = i++ % 2 == 0 ? "user" : "assistant"; word != nullptr)
      messages.push_back({{"role", role}, {"content", word}});
  }
  return messages.dump();
}

std::string pair_of(const std::string& more, const std::string& chosen, const std::string& rejected) {
  return fmt::format(R"({{{}"chosen": {}, "rejected": {}}})", more.empty() ? "" : more + ", ", chosen, rejected);
}

TEST(Preferences, StringsContinueAPromptOrAnswerAQuestion) {
  EXPECT_EQ(show_pair(R"({"prompt": "q", "chosen": " a", "rejected": ""})"), "q> a over q>");
  EXPECT_EQ(show_pair(R"({"system": "s", "question": "q", "chosen": "a", "rejected": "b"})"),
            "[s][q]>[a] over [s][q]>[b]");
  EXPECT_EQ(
      show_pair(R"({"Q": "q", "good": "a", "bad": "b"})", {{"prompt", "Q"}, {"chosen", "good"}, {"rejected", "bad"}}),
      "q>a over q>b");
  EXPECT_EQ(show_pair(R"({"prompt": "q", "chosen": "a", "rejected": "b"})", {{"instruction", "prompt"}}),
            "[q]>[a] over [q]>[b]");
}

TEST(Preferences, WholeTextsShareTheirPrompt) {
  EXPECT_EQ(show_pair(R"({"chosen": "It is blue", "rejected": "It is green"})"), "It is> blue over It is> green");
  EXPECT_EQ(show_pair(R"({"chosen": "café", "rejected": "cafè"})"), "caf>é over caf>è");
  EXPECT_EQ(show_pair(R"({"note": "by hand", "id": "x1", "chosen": "q a", "rejected": "q b"})", {{"note", "none"}}),
            "q> a over q> b");
}

TEST(Preferences, MessagesMayFollowTheirPromptOrHoldIt) {
  const std::string prompt = turns({"q", "x", "r"}), a = turns({"q", "x", "r", "a"}), b = turns({"q", "x", "r", "b"});
  const auto in_a_cell = [](const std::string& json) { return OrderedJson(json).dump(); };
  for (const std::string& line :
       {pair_of(R"("prompt": )" + prompt, turns({nullptr, "a"}), turns({nullptr, "b"})),
        pair_of(R"("prompt": )" + prompt, R"("a")", R"("b")"),
        pair_of(R"("conversations": )" + prompt, R"({"from": "gpt", "value": "a"})",
                R"({"from": "gpt", "value": "b"})"),
        pair_of(R"("conversations": )" + in_a_cell(prompt), R"("{'from': 'gpt', 'value': 'a'}")",
                in_a_cell(R"({"role": "assistant", "content": "b"})")),
        pair_of("", a, b), pair_of(R"("prompt": )" + prompt, a, b), pair_of(R"("prompt": "r", "messages": )" + a, a, b),
        pair_of(R"("prompt": "r")", in_a_cell(a), in_a_cell(b))}) {
    EXPECT_EQ(show_pair(line), "[q][x][r]>[a] over [q][x][r]>[b]") << line;
  }
  EXPECT_EQ(show_pair(pair_of(R"("prompt": )" + turns({"q"}), turns({nullptr, "a", "r", "c"}), turns({nullptr, "b"}))),
            "[q]>[a][r]>[c] over [q]>[b]");
}

TEST(Preferences, NamingTheAnswerLearnsOnlyThat) {
  EXPECT_EQ(show_pair(R"({"prompt": "q", "chosen": "a", "rejected": "b"})", {{"completion", "chosen"}}), "q>a");
}

TEST(Preferences, WhatWouldBeLostIsRefusedWithARemedyThatKeepsThePair) {
  using Case = std::pair<std::string, std::string_view>;
  for (const Case& each :
       {Case{R"({"prompt": "q", "chosen": "a"})", "needs both"},
        Case{R"({"prompt": "q", "chosen": "a", "rejected": null})", "needs both"},
        Case{R"({"system": "s", "prompt": "q", "chosen": "a", "rejected": "b"})", "--columns instruction=prompt, or"},
        Case{R"({"topic": "q", "chosen": "a", "rejected": "b"})", "--columns prompt=NAME"},
        Case{R"({"topic": "q r", "chosen": "It is a", "rejected": "It is b"})", "--columns prompt=topic"},
        Case{R"({"question": null, "chosen": "It is a", "rejected": "It is b"})", "null as its 'question'"},
        Case{pair_of(R"("messages": )" + turns({"q", "a"}), R"("a")", R"("b")"), "Remove that turn"},
        Case{pair_of("", turns({"q", "a"}), turns({"r", "b"})), "differ before the first answer"},
        Case{pair_of(R"("prompt": "q")", R"("a")", turns({nullptr, "b"})), "Give both alike"}}) {
    EXPECT_TRUE(test::fails_with([&] { show_pair(each.first); }, {each.second})) << each.first;
  }
}

}  // namespace
}  // namespace fsdp::data
