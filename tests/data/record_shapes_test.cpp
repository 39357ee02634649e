// Records from their lines to their tokens, in a model that reads bytes.
#include <fmt/core.h>
#include <malloc.h>

#include <random>

#include "data/json_lines.h"
#include "tests/support/expect.h"

namespace fsdp::data {
namespace {

constexpr const char* kToolTemplate =
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

class RecordShapes : public testing::Test {
 protected:
  Records encode(const std::string& lines, const Columns& columns = {}) const {
    const TextFile file{"data", SharedBytes::adopt(lines)};
    const JsonLinesEncoding encoding(tokenizer, 0, chats, columns);
    const size_t middle = encoding.next_cut(file, lines.size() / 2);
    return {SharedBytes::adopt(encoding.encode(file, 0, middle) + encoding.encode(file, middle, lines.size())), "data"};
  }

  /// Returns the record's text, with brackets around its targets.
  std::string marked(const OrderedJson& record, const Columns& columns = {}) const {
    const Records records = encode(record.dump(), columns);
    std::string text;
    bool in_targets = false;
    for (const MarkedToken token : records[0]) {
      if (token.is_target() != std::exchange(in_targets, token.is_target())) text += in_targets ? "⟦" : "⟧";
      text += static_cast<char>(token.id());
    }
    return text;
  }

  Tokenizer tokenizer{byte_tokenizer_json(), "bytes"};
  JsonLinesEncoding::Chats chats{ChatFormat({kToolTemplate, "the template"}, tokenizer, {})};
};

/// A conversation, apart from any way of writing it down.
struct Conversation {
  struct Turn {
    std::string role, words, reasoning;
    std::optional<int> argument;  // The turn calls the tool with this.
    bool trained = true;
  };

  Conversation(uint64_t seed, bool with_extras) : has_tools(with_extras) {
    std::mt19937_64 random(seed);
    const auto words = [&] {
      const std::array pieces{"a", " b", "é", "\n", "'", "\"", "\\", "[1]", "{", "True", "4", "🙂"};
      std::string text = "w";
      for (uint64_t count = random() % 5; count > 0; --count) text += pieces[random() % pieces.size()];
      return text + ".";
    };
    if (random() % 2 == 0) turns.push_back({"system", words()});
    for (uint64_t exchanges = 1 + random() % 3; exchanges > 0; --exchanges) {
      turns.push_back({"user", words() + "\n\n" + words()});
      if (with_extras && random() % 2 == 0) {
        turns.push_back({"assistant", "", "", static_cast<int>(random() % 100)});
        turns.push_back({"tool", words()});
      }
      turns.push_back({"assistant", words(), with_extras && random() % 2 == 0 ? words() : ""});
      turns.back().trained = !with_extras || exchanges == 1 || random() % 2 == 0;
    }
  }

  /// Returns what marked() must give. A zero byte follows the last answer.
  std::string expected() const {
    std::string text = has_tools ? R"(<|im_start|>tools
[{"type": "function", "function": {"name": "f", "parameters": {"z": {}, "a": {}}}}]<|im_end|>)"
                                 : "";
    for (const Turn& turn : turns) {
      const bool learnt = turn.role == "assistant" && turn.trained;
      text += fmt::format("<|im_start|>{}\n{}{}{}{}<|im_end|>{}", turn.role, learnt ? "⟦" : "",
                          turn.reasoning.empty() ? "" : "<think>" + turn.reasoning + "</think>", turn.words,
                          turn.argument ? fmt::format(R"(<call>f{{"z": {}, "a": "x"}}</call>)", *turn.argument) : "",
                          learnt && &turn != &turns.back() ? "⟧" : "");
    }
    return text + '\0';
  }

  std::vector<Turn> turns;
  bool has_tools;
};

OrderedJson arguments_of(const Conversation::Turn& turn) { return {{"z", *turn.argument}, {"a", "x"}}; }
OrderedJson tool_with_schema_as(const char* key) {
  return {{"name", "f"}, {key, OrderedJson::parse(R"({"z": {}, "a": {}})")}};
}

OrderedJson as_openai(const Conversation& chat) {
  OrderedJson record;
  for (const Conversation::Turn& turn : chat.turns) {
    OrderedJson message{{"role", turn.role}, {"content", turn.words}};
    if (!turn.reasoning.empty()) message["reasoning_content"] = turn.reasoning;
    if (!turn.trained) message["weight"] = 0;
    if (turn.argument) {
      message["content"] = nullptr;
      message["tool_calls"][0]["function"] = {{"name", "f"}, {"arguments", arguments_of(turn).dump()}};
    }
    record["messages"].push_back(message);
  }
  if (chat.has_tools) record["tools"][0] = {{"type", "function"}, {"function", tool_with_schema_as("parameters")}};
  return record;
}

/// An Arrow table gives every object the keys that any other in its place has.
OrderedJson as_arrow_row(const Conversation& chat) {
  OrderedJson record = as_openai(chat);
  for (size_t i = 0; i < chat.turns.size(); ++i) {
    OrderedJson& message = record["messages"][i];
    for (const char* key : {"reasoning_content", "weight", "tool_calls", "name"}) message.emplace(key, nullptr);
    if (!chat.turns[i].argument) continue;
    OrderedJson& arguments = message["tool_calls"][0]["function"]["arguments"] = arguments_of(chat.turns[i]);
    arguments["of_another_tool"] = nullptr;
  }
  if (chat.has_tools) record["tools"][0]["function"]["parameters"]["of_another_tool"] = nullptr;
  record["text"] = nullptr;
  return record;
}

OrderedJson as_csv_row(const Conversation& chat) {
  const OrderedJson record = as_openai(chat);
  return {{" Messages", record["messages"].dump(1)},
          {"TOOLS", chat.has_tools ? record["tools"].dump() : ""},
          {"Weight ", "1.0"}};
}

OrderedJson as_sharegpt(const Conversation& chat) {
  OrderedJson record;
  for (const Conversation::Turn& turn : chat.turns) {
    const char* from = turn.role == "user" ? "human" : turn.role == "tool" ? "observation" : "gpt";
    if (turn.role == "system") {
      record["system"] = turn.words;
    } else if (turn.argument) {
      const OrderedJson call{{"name", "f"}, {"arguments", arguments_of(turn)}};
      record["conversations"].push_back({{"from", "function_call"}, {"value", call.dump()}});
    } else {
      record["conversations"].push_back(
          {{"from", from}, {"value", turn.words}, {"thinking", turn.reasoning}, {"masked", !turn.trained}});
      if (turn.role != "assistant") record["conversations"].back().erase("masked");
    }
  }
  if (chat.has_tools) record["tools"] = "[" + tool_with_schema_as("parameters").dump() + "]";
  return record;
}

OrderedJson as_anthropic(const Conversation& chat) {
  OrderedJson record;
  for (const Conversation::Turn& turn : chat.turns) {
    OrderedJson parts;
    if (!turn.reasoning.empty()) parts.push_back({{"type", "thinking"}, {"thinking", turn.reasoning}});
    if (turn.argument) {
      parts.push_back({{"type", "tool_use"}, {"name", "f"}, {"input", arguments_of(turn)}});
    } else if (turn.role == "tool") {
      parts.push_back({{"type", "tool_result"}, {"content", turn.words}});
    } else {
      for (const std::string& half : {turn.words.substr(0, 1), turn.words.substr(1)}) {
        parts.push_back({{"type", "text"}, {"text", half}});
      }
    }
    if (turn.role == "system") {
      record["system"] = parts;
    } else {
      record["messages"].push_back({{"role", turn.role == "tool" ? "user" : turn.role}, {"content", parts}});
      if (!turn.trained) record["messages"].back()["train"] = false;
    }
  }
  if (chat.has_tools) record["tools"].push_back(tool_with_schema_as("input_schema"));
  return record;
}

/// The completion starts with the first answer, so that it has all of the targets.
OrderedJson as_prompt_and_completion(const Conversation& chat) {
  OrderedJson record = as_openai(chat);
  const OrderedJson messages = record["messages"];
  record.erase("messages");
  for (const OrderedJson& message : messages) {
    const bool answered = record.contains("completion") || message["role"] == "assistant";
    record[answered ? "completion" : "prompt"].push_back(message);
  }
  return record;
}

OrderedJson as_alpaca(const Conversation& chat, const char* input_key, const char* output_key) {
  const std::vector<Conversation::Turn>& turns = chat.turns;
  const std::string& question = turns[turns.size() - 2].words;
  const size_t blank_line = question.find(".\n\nw") + 1;
  OrderedJson record{{"instruction", question.substr(0, blank_line)},
                     {input_key, question.substr(blank_line + 2)},
                     {output_key, turns.back().words}};
  if (turns[0].role == "system") record["system"] = turns[0].words;
  for (size_t i = turns.size() % 2; i + 2 < turns.size(); i += 2) {
    record["history"].push_back(OrderedJson::array({turns[i].words, turns[i + 1].words}));
  }
  return record;
}

TEST_F(RecordShapes, RandomConversationsHaveTheSameIdsAndLabelsInEveryShape) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const Conversation chat(seed, /*with_extras=*/seed % 2 == 0);
    std::vector shapes{as_openai(chat),   as_arrow_row(chat), as_csv_row(chat),
                       as_sharegpt(chat), as_anthropic(chat), as_prompt_and_completion(chat)};
    if (!chat.has_tools) {
      shapes.push_back(as_openai(chat)["messages"]);
      shapes.push_back(as_alpaca(chat, "input", "output"));
      shapes.push_back(as_alpaca(chat, "context", "response"));
    }
    OrderedJson tokenized;
    const Records records = encode(shapes[0].dump());
    for (const MarkedToken token : records[0]) {
      tokenized["input_ids"].push_back(token.id());
      tokenized["labels"].push_back(token.is_target() ? token.id() : -100);
    }
    shapes.push_back(tokenized);
    for (const OrderedJson& shape : shapes) ASSERT_EQ(marked(shape), chat.expected()) << shape.dump();
  }
}

TEST_F(RecordShapes, ColumnsNamedAsAPromptAndACompletionArePlainTextAndPartOfTheCachesKey) {
  const Columns columns{{"prompt", "question"}, {"completion", "answer"}};
  EXPECT_EQ(marked({{"question", "2+2="}, {"answer", 4}}, columns), std::string("2+2=⟦4") + '\0');
  EXPECT_NE(JsonLinesEncoding(tokenizer, 0, chats, columns).key(), JsonLinesEncoding(tokenizer, 0, chats).key());
}

TEST_F(RecordShapes, TheLogSaysHowTheRecordsWereRead) {
  const std::string lines = R"({"question": "q", "answer": "a", "id": 1}
                               {"question": "", "answer": ""}
                               {"input_ids": [1, 2]}
                               {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}
                               {"Question": "q", "Answer": "a", "rules": "r"}
                               {"text": "t"})";
  EXPECT_EQ(JsonLinesEncoding::describe(encode(lines)),
            "1 text, 1 chat from 'conversations', 2 chats from 'question' and 'answer', 1 tokenized record. "
            "Unused keys: 'id', 'rules'");
  EXPECT_TRUE(JsonLinesEncoding::describe(encode(lines, {{"system", "rules"}})).ends_with("keys: 'id'"));
  const auto misspelled = [&] { JsonLinesEncoding::describe(encode(lines, {{"system", "ruels"}})); };
  EXPECT_TRUE(test::fails_with(misspelled, {"no record in data has 'ruels'", "'rules'"}));
}

TEST_F(RecordShapes, AModelWithoutATemplateIsToldHowToReadPairsAsPlainText) {
  chats.format.reset();
  chats.why_not = "there is no template";
  EXPECT_TRUE(test::fails_with([&] { encode(R"({"query": "q", "response": "a"})"); },
                               {"line 1", "there is no template", "--columns prompt=query,completion=response"}));
}

TEST(RecordsIndex, ManyRecordsAreJoinedAndSelectedWithoutGrowingTheHeap) {
  constexpr int32_t kCount = 300'000;
  std::string bytes;
  for (int32_t i = 0; i < kCount; ++i) Records::append(bytes, {std::vector(i % 3 + 1, MarkedToken(i, true))});
  const SharedBytes shared = SharedBytes::adopt(std::move(bytes));
  const auto heap_bytes = [] { return static_cast<int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd); };
  const int64_t before = heap_bytes();

  const Records all(shared, "all");
  const Records twice = Records::join(std::vector{all, all}, "twice");
  const Records whole = twice.select([](int64_t) { return true; }, "whole");
  const Records most = whole.select([](int64_t record) { return record % 10 != 9; }, "most");
  EXPECT_LT(heap_bytes() - before, kCount);
  ASSERT_EQ(most.size(), 2 * kCount / 10 * 9);
  for (int64_t i = 0; i < most.size(); ++i) {
    const int64_t original = (i / 9 * 10 + i % 9) % kCount;
    ASSERT_EQ(std::ssize(most[i]), original % 3 + 1);
    ASSERT_EQ(most[i].back().id(), original);
  }
}

}  // namespace
}  // namespace fsdp::data
