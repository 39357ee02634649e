// What each shape of record means, before any template or tokenizer sees it.
#include "data/records/record_reader.h"

#include <fmt/core.h>

#include "data/records/fields.h"
#include "tests/support/expect.h"

namespace fsdp::data {
namespace {

using Refusals = std::vector<std::pair<std::string, std::string_view>>;

RecordContents contents_of(std::string_view line, const Columns& columns = {}) {
  return read_record(parse_ordered_json(line, "the line"), check_columns(columns), "{{ m.name }}");
}

/// Returns a chat as "role:content" for each turn, with a ! before a turn that is context.
std::string turns_of(std::string_view line, const Columns& columns = {}) {
  const Chat chat = contents_of(line, columns).chat;
  std::string shown;
  for (size_t i = 0; i < chat.messages.size(); ++i) {
    shown += fmt::format("{}{}{}:{}", i == 0 ? "" : "|", chat.untrained.contains(i) ? "!" : "",
                         chat.messages[i]["role"].get<std::string>(), chat.messages[i]["content"].get<std::string>());
  }
  return shown;
}

/// Returns the ids of a tokenized record, with a * before each target.
std::string ids_of(std::string_view line, const Columns& columns = {}) {
  const RecordContents contents = contents_of(line, columns);
  std::string shown;
  for (const MarkedToken token : contents.tokens.tokens) {
    shown += fmt::format("{}{}{}", shown.empty() ? "" : " ", token.is_target() ? "*" : "", token.id());
  }
  return shown;
}

/// The library's own parser keeps the order of keys, which the comparison of its dumps then checks too.
std::string compact(std::string_view json) { return OrderedJson::parse(json).dump(); }

void expect_refused(const Refusals& cases, const Columns& columns = {}) {
  for (const auto& each : cases) {
    EXPECT_TRUE(test::fails_with([&] { contents_of(each.first, columns); }, {each.second})) << each.first;
  }
}

TEST(OrderedJsonParser, AgreesWithTheLibrarysAndTakesLinearTime) {
  const std::string text = R"([{"z": [1, -2, 3.5, 18446744073709551615], "a": {"y": null, "b": {}}}, [], "é", true])";
  EXPECT_EQ(parse_ordered_json(text, "text").dump(), compact(text));
  std::string wide = "{";
  for (int i = 0; i < 200'000; ++i) wide += fmt::format(R"("key {}": 0, )", i);
  EXPECT_EQ(contents_of(wide + R"("text": "a"})").completion, "a");  // A search for each key would take minutes.
  expect_refused(
      {{R"({"a": {"b": 1, "b": 2}})", "twice"},
       {std::string(65, '[') + std::string(65, ']'), "limit of 64"},
       {R"({"question": "q", "answer": "a", "chat_template_kwargs": )" + wide + R"("z": 0}})", "1024 keys"}});
}

TEST(RecordReader, QuestionsAndAnswersUnderTheUsualNamesAreChats) {
  for (const char* line :
       {R"({"question": "q", "answer": "4"})", R"({"input": "q", "output": 4})", R"({"query": "q", "response": "4"})",
        R"({"problem": "q", "solution": "4"})", R"({"prompt": "q", "response": "4"})",
        R"({"inputs": "q", "targets": "4"})", R"({"user": "q", "assistant": "4"})",
        R"({" Question ": "q", "ANSWER": "4", "System Prompt": "", "weight": ""})",
        R"({"instruction": "q", "input": "", "output": "4", "history": "[]", "system": null})",
        R"({"instruction": "", "input": "q", "output": "4"})", R"({"question": "q", "prompt": "q", "answer": "4"})",
        R"({"instruction": "q", "output": "4", "text": "### Instruction: q ### Response: 4"})"}) {
    EXPECT_EQ(turns_of(line), "user:q|assistant:4") << line;
  }
  EXPECT_EQ(turns_of(R"({"instruction": "sort []", "input": "[]", "output": "[]"})"),
            "user:sort []\n\n[]|assistant:[]");
  EXPECT_EQ(turns_of(R"({"instruction": "i", "context": "c", "response": 2.5})"), "user:i\n\nc|assistant:2.5");
  EXPECT_EQ(turns_of(R"({"instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]]})"),
            "system:s|user:a|assistant:b|user:c|assistant:d");
  EXPECT_EQ(contents_of(R"({"question": "q", "reasoning": "so", "answer": "a"})").chat.messages[1]["reasoning_content"],
            "so");
}

TEST(RecordReader, OnlyAPromptAndACompletionThatAreStringsArePlainText) {
  const std::string sample = R"("[{\"role\": \"user\", \"content\": \"x\"}]")";
  const RecordContents about_a_chat = contents_of(R"({"prompt": "Write a chat", "completion": )" + sample + "}");
  EXPECT_EQ(about_a_chat.kind, RecordContents::Kind::kCompletion);
  EXPECT_EQ(contents_of(R"({"Prompt": "[]", "Completion ": 4})").completion, "4");
  EXPECT_EQ(turns_of(R"({"prompt": )" + sample + R"(, "completion": "y"})"), "user:x|assistant:y");
  EXPECT_EQ(turns_of(R"({"prompt": "x", "completion": [{"role": "assistant", "content": "y"}]})"),
            "user:x|assistant:y");
  EXPECT_EQ(turns_of(R"({"prompt": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"},
                                    {"role": "user", "content": "c"}],
                         "completion": [{"role": "assistant", "content": "d"}]})"),
            "user:a|!assistant:b|user:c|assistant:d");
}

TEST(RecordReader, ATextStaysATextBesideKeysThatDoNotChangeIt) {
  for (const char* line :
       {R"({"text": "review", "label": 0})", R"({"text": "review", "prompt": "", "completion": "", "messages": []})",
        R"({"text": "review", "input_ids": [1, 2]})", R"({"text": "review", "conversation": "c17", "target": "1"})",
        R"({"Text": "other", "text": "review"})"}) {
    const RecordContents contents = contents_of(line);
    EXPECT_EQ(contents.kind, RecordContents::Kind::kText) << line;
    EXPECT_EQ(contents.completion, "review");
  }
}

TEST(RecordReader, RowsWithoutWordsAreBlank) {
  for (const char* line : {"{}", "[]", R"({"a": "", "b": null, "c": " "})", R"({"id": 3, "text": ""})",
                           R"({"": "3", "question": "", "answer": ""})"}) {
    EXPECT_EQ(contents_of(line).kind, RecordContents::Kind::kBlank) << line;
  }
  EXPECT_EQ(contents_of(R"({"text": "\n"})").kind, RecordContents::Kind::kText);
}

TEST(RecordReader, ColumnsNameWhatToRead) {
  const char* line = R"({"Problem": "p", "solution": "s", "answer": "a", "context": "c", "text": "t"})";
  const RecordContents plain =
      contents_of(line, {{"prompt", "problem"}, {"Completion", "solution"}, {"context", "none"}});
  EXPECT_EQ(plain.kind, RecordContents::Kind::kCompletion);
  EXPECT_EQ(plain.prompt + plain.completion, "ps");
  EXPECT_EQ(plain.unused, (std::set<std::string>{"answer", "context", "text"}));
  EXPECT_EQ(turns_of(line, {{"output", "answer"}, {"system", "text"}}), "system:t|user:p\n\nc|assistant:a");
  EXPECT_EQ(contents_of(line, {{"text", "solution"}}).completion, "s");
  EXPECT_EQ(
      contents_of(R"({"prompt": "a", "completion": "b"})", {{"prompt", "completion"}, {"completion", "prompt"}}).prompt,
      "b");
  EXPECT_EQ(
      turns_of(R"({"chosen": [{"role": "assistant", "content": "a"}], "rejected": "b"})", {{"messages", "chosen"}}),
      "assistant:a");

  expect_refused({{line, "--columns context=none"},
                  {R"({"problem": "p", "other": "o"})", "no 'solution', which --columns names as its completion"},
                  {R"({"problem": "p", "other": "o"})", "'problem' and 'other'"}},
                 {{"prompt", "problem"}, {"completion", "solution"}});
  expect_refused({{line, "no use for that"}}, {{"text", "text"}, {"system", "context"}});
  expect_refused({{line, "'question' before an equals sign"}}, {{"question", "prompt"}});
  expect_refused({{line, "'answer' twice"}}, {{"prompt", "answer"}, {"completion", "answer"}});
}

TEST(RecordReader, PythonsReprOfMessagesIsReadAsPythonReadsIt) {
  const OrderedJson record{{"messages", R"([{'role': 'user', 'content': 'it\'s "True" (\\n)\n\x07\u200b\U000e0001é',
      'name': None}, {'role': 'assistant', 'content': "None's", 'train': False}])"}};
  EXPECT_EQ(turns_of(record.dump()), "user:it's \"True\" (\\n)\n\a\u200b\U000e0001é|!assistant:None's");
  EXPECT_EQ(turns_of(R"({"query": "c", "response": "d", "history": "[('a', 'b')]"})"),
            "user:a|assistant:b|user:c|assistant:d");
  const std::string numpy = R"("[{'content': 'a', 'role': 'system'}\n {'content': 'b', 'role': 'user'}]")";
  expect_refused({{R"({"messages": )" + numpy + "}", "NumPy"},
                  {R"({"completion": "c", "prompt": )" + numpy + "}", "NumPy"},
                  {R"({"input_ids": "[1 2 3]"})", "NumPy"},
                  {R"({"messages": "[{\"role\": \"user\", \"cont"})", "cut long cells short"}});
}

TEST(RecordReader, ToolsAndCallsHaveOneFormWhicheverTheyCameIn) {
  const std::string messages = compact(R"([
      {"role": "assistant", "content": "", "reasoning_content": "hm",
       "tool_calls": [{"id": "c1", "type": "function", "function": {"name": "f", "arguments": {"z": 1, "a": [2]}}}]},
      {"role": "tool", "content": "{\"t\": [1, {}], \"u\": \"é,\\n\"}", "tool_call_id": "c1"}])");
  const std::string variables =
      compact(R"({"tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]})");
  for (const char* line : {
           R"({"tools": "[{\"name\": \"f\", \"parameters\": {\"type\": \"object\"}}]", "messages": [
               {"role": "assistant", "content": null, "reasoning": "hm", "tool_calls": [
                 {"index": 0, "id": "c1", "function": {"arguments": "{\"z\": 1, \"a\": [2]}", "name": "f"}}]},
               {"role": "tool", "tool_call_id": "c1", "content": {"t": [1, {}], "u": "é,\n"}}]})",
           R"({"tools": [{"name": "f", "input_schema": {"type": "object"}}], "messages": [
               {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm", "signature": "x"},
                 {"type": "tool_use", "id": "c1", "name": "f", "input": {"z": 1, "a": [2]}}]},
               {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1",
                 "content": [{"type": "text", "text": "{\"t\": [1, {}], \"u\": \"é,\\n\"}"}]}]}]})",
           R"({"functions": [{"type": "function", "name": "f", "parameters": "{\"type\": \"object\"}"}],
               "conversations": [
               {"from": "function_call", "thinking": "hm",
                "value": "{\"id\": \"c1\", \"name\": \"f\", \"arguments\": {\"z\": 1, \"a\": [2]}}"},
               {"from": "observation", "value": "{\"t\": [1, {}], \"u\": \"é,\\n\"}", "tool_call_id": "c1"}]})"}) {
    const Chat chat = contents_of(line).chat;
    EXPECT_EQ(chat.messages.dump(), messages);
    EXPECT_EQ(chat.variables.dump(), variables);
  }
}

TEST(RecordReader, NullsThatATableFilledInAreDroppedAndOthersKept) {
  const auto arguments = [](std::string_view filling, std::string_view given) {
    const std::string line = fmt::format(
        R"([{{"role": "user", "content": "q"{}}},
            {{"role": "assistant", "content": "", "function_call": {{"name": "f", "arguments": {}}}}}])",
        filling, given);
    return contents_of(line).chat.messages[1]["tool_calls"][0]["function"]["arguments"].dump();
  };
  const std::string with_nulls = R"({"a":null,"b":[null,{"c":null}]})";
  EXPECT_EQ(arguments("", with_nulls), with_nulls);
  EXPECT_EQ(arguments(R"(, "function_call": null)", with_nulls), R"({"b":[null,{}]})");
  EXPECT_EQ(arguments(R"(, "function_call": null)", OrderedJson(with_nulls).dump()), with_nulls);

  const auto schema = [](std::string_view given) {
    const std::string line =
        fmt::format(R"({{"query": "q", "answer": "a", "tools": [{{"name": "f", "parameters": {}}}]}})", given);
    return contents_of(line).chat.variables["tools"][0]["function"]["parameters"].dump();
  };
  EXPECT_EQ(schema(R"({"x": {"default": null}})"), R"({"x":{"default":null}})");
  EXPECT_EQ(schema(R"({"x": {"default": null}, "y": null})"), R"({"x":{}})");
}

TEST(RecordReader, OtherKeysReachTheTemplateAndAreListedIfItIgnoresThem) {
  const RecordContents contents = contents_of(
      R"({"id": 7, "blank": "", "system": "s", "chat_template_kwargs": "{\"effort\": [1], \"gone\": null}",
          "messages": [{"role": "System", "content": "s"},
                       {"mood": "calm", "name": "n", "role": "developer", "content": ["a", {"text": "b"}]}]})");
  EXPECT_EQ(contents.chat.messages.dump(), compact(R"([{"role": "system", "content": "s"},
                       {"role": "developer", "content": "ab", "mood": "calm", "name": "n"}])"));
  EXPECT_EQ(contents.chat.variables.dump(), R"({"effort":[1]})");
  EXPECT_EQ(contents.unused, (std::set<std::string>{"chat_template_kwargs.effort", "id", "messages.mood"}));
}

TEST(RecordReader, AWeightMayBeSpelledAsACellSpellsIt) {
  const auto trained = [](std::string_view weight) {
    return contents_of(fmt::format(R"({{"text": "a", "Weight": {}}})", weight)).trained;
  };
  for (const char* on : {"1", "true", R"("1.0")", R"("TRUE")", R"("")", "null"}) EXPECT_TRUE(trained(on)) << on;
  for (const char* off : {"0.0", "false", R"("0")", R"(" False ")"}) EXPECT_FALSE(trained(off)) << off;
  for (const char* other : {"0.5", R"("2")", R"("nan")", R"("heavy")", "[1]"}) {
    EXPECT_TRUE(test::fails_with([&] { trained(other); }, {"'Weight'", "weigh the same"})) << other;
  }
}

TEST(RecordReader, TokenizedRecordsFollowHuggingFacesConventions) {
  for (const char* line :
       {R"({"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8], "text": "its source"})",
        R"({"input_ids": "[5, 6, 7, 8]", "completion_mask": "[False, False, True, True]", "labels": ""})",
        R"({"input_ids": [5, 6, 7, 8], "completion_mask": [0, 1, 1, 1], "assistant_masks": [1, 0, 1, 1]})",
        R"({"input_ids": [0, 5, 6, 7, 8, 0], "labels": [0, 5, -100, 7, 8, 0], "attention_mask": [0, 1, 1, 1, 1, 0],
               "position_ids": [1, 0, 1, 2, 3, 1]})"}) {
    EXPECT_EQ(ids_of(line), "5 6 *7 *8") << line;
  }
  EXPECT_EQ(ids_of(R"({"input_ids": [5, 6, 7]})"), "5 *6 *7");
  EXPECT_EQ(
      ids_of(R"({"t": [5, 6, 7], "loss_mask": [0, 0, 1]})", {{"input_ids", "t"}, {"completion_mask", "loss_mask"}}),
      "5 6 *7");
  expect_refused({{R"({"input_ids": [5, 6, 7], "labels": [-100, 7, -100]})", "shifted by one"},
                  {R"({"input_ids": [5, 6, 7], "labels": [5, 9, 7]})", "index 1 is 9, and the token there is 6"},
                  {R"({"input_ids": [5, 6], "labels": [-1, 6]})", "with -100"},
                  {R"({"input_ids": [5, 6], "labels": [6]})", "length of 1"},
                  {R"({"input_ids": [5, 6], "labels": 1})", "not a list"},
                  {R"({"input_ids": [[5, 6]]})", "flat list"},
                  {R"({"input_ids": [5, -6]})", "'-6' at index 1"},
                  {R"({"input_ids": [5, 6.5]})", "whole numbers"},
                  {R"({"input_ids": [5, 4294967302]})", "whole numbers"},
                  {R"({"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1]})", "between its ones"},
                  {R"({"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]})", "packed"},
                  {R"({"input_ids": [5, 6, 7], "seq_lengths": [2, 1]})", "packed"},
                  {R"({"input_ids": [5, 6], "loss_mask": [0, 1]})", "completion_mask=NAME"}});
}

TEST(RecordReader, ARecordWithNoSingleReadingIsRefusedWithItsColumns) {
  expect_refused({{R"({"title": "a", "Body": "b"})", "'title' and 'Body'"},
                  {R"({"completion": "a"})", "--columns"},
                  {R"({"problem": "p", "solution": "s", "Answer": "a"})", "both 'Answer' and 'solution'"},
                  {R"({"question": "q", "answer": null})", "null as its 'answer'"},
                  {R"({"instruction": null, "input": "", "output": "a"})", "no instruction"},
                  {R"({"question": "q", "answer": "a", "reasoning": "off"})", "a switch"},
                  {R"({"role": "user", "content": "a"})", "single message"},
                  {R"({"question": "q", "answer": true})", "boolean as its 'answer'"},
                  {R"({"question": "q", "answer": 123456789012345678901234})", "Make that a string"},
                  {R"({"Text": "a", "TEXT": "b"})", "either could be meant"},
                  {R"({"question": "q", "answer": "a", "text": "other words"})", "--columns text=text"},
                  {R"({"messages": "a"})", "not a list"},
                  {R"({"messages": [7]})", "message 1 of 'messages' has no 'role'"},
                  {R"([{"from": "narrator", "value": "a"}])", "'narrator'"},
                  {R"([{"role": "user"}])", "no 'content'"},
                  {R"("words")", "--format text"}});
}

TEST(RecordReader, KeysThatCannotBeHonouredAreRefused) {
  const auto answer = [](std::string_view keys) { return fmt::format(R"([{{"role": "assistant", {}}}])", keys); };
  const auto beside_chat = [](std::string_view keys) {
    return fmt::format(R"({{"messages": [{{"role": "user", "content": "x"}}], {}}})", keys);
  };
  const auto beside_pair = [](std::string_view keys) {
    return fmt::format(R"({{"prompt": "a", "completion": "b", {}}})", keys);
  };
  expect_refused({{answer(R"("content": "a", "weight": 0.5)"), "weigh the same"},
                  {answer(R"("content": "a", "label": false)"), "bad example"},
                  {answer(R"("content": "a", "mask": true)"), "masks"},
                  {answer(R"("content": "", "refusal": "no")"), "never see"},
                  {answer(R"("content": "a", "images": ["b"])"), "cannot see"},
                  {answer(R"("content": [{"type": "image_url", "image_url": "b"}])"), "cannot see"},
                  {answer(R"("content": [{"type": "file"}])"), "'file'"},
                  {answer(R"("content": [{"type": "text", "text": "a", "train": false}])"), "whole turns"},
                  {answer(R"("content": [{"type": "tool_use", "name": "f"}, "then"])"), "text after a tool call"},
                  {answer(R"("content": "a", "reasoning": "b", "thinking": "c")"), "other reasoning"},
                  {answer(R"("tool_calls": [{"arguments": {}}])"), "no 'name'"},
                  {answer(R"("tool_calls": [{"name": "f", "arguments": "{x"}])"), "not valid JSON"},
                  {answer(R"("tool_calls": [{"name": "f", "kwargs": {"x": 1}}])"), "'kwargs'"},
                  {R"([{"role": "user", "content": "a", "train": true}])", "only the assistant's"},
                  {R"([{"role": "user", "content": "a", "reasoning": "b"}])", "only an assistant's"},
                  {R"({"completion": "b", "prompt": )" + answer(R"("content": "a", "weight": 1)") + "}", "of a prompt"},
                  {R"({"messages": [{"role": "system", "content": "a"}], "system": "b"})", "another system message"},
                  {R"({"messages": [{"role": "assistant", "content": "x"}], "prompt": "Q"})", "never see"},
                  {beside_chat(R"("completion": "b")"), "never see"},
                  {beside_chat(R"("context": "C")"), "never see"},
                  {beside_chat(R"("reasoning": "R")"), "never see"},
                  {beside_chat(R"("documents": ["D"])"), "never see"},
                  {beside_chat(R"("system": "S", "system_prompt": "T")"), "never see"},
                  {beside_chat(R"("chat_template_kwargs": {"tools": [1]})"), "'tools'"},
                  {beside_chat(R"("tools": [{"description": "d"}])"), "no name"},
                  {beside_chat(R"("labels": [1])"), "Give 'input_ids'"},
                  {beside_pair(R"("label": false)"), "bad example"},
                  {beside_pair(R"("label": "-1")"), "bad example"},
                  {beside_pair(R"("system": "c")"), "--columns instruction=prompt,output=completion"},
                  {beside_pair(R"("reasoning": "c")"), "never see"},
                  {beside_pair(R"("tools": [{"name": "f"}])"), "only a chat"},
                  {beside_pair(R"("image_url": "c")"), "cannot see"},
                  {R"({"question": "q", "choices": ["x", "y"], "answer": 1})", "'choices'"},
                  {R"({"prompt": "a", "text": "b"})", "never see"},
                  {R"({"text": "a", "response": "b"})", "never see"},
                  {R"({"text": "a", "target": "b"})", "never see"}});
}

}  // namespace
}  // namespace fsdp::data
