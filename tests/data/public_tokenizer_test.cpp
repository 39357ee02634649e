#include "fsdp/tokenizer.h"
#include "tests/data/small_tokenizer.h"
#include "tests/support/expect.h"

namespace fsdp {
namespace {

using Ids = std::vector<int32_t>;

/// Has a folder with a tokenizer alone, which starts each text with <|im_start|>.
class HostPublicTokenizer : public testing::Test {
 protected:
  HostPublicTokenizer() {
    folder.write("tokenizer.json", test::small_tokenizer(R"({"post_processor": {"type": "TemplateProcessing",
        "special_tokens": {"s": {"ids": [267]}}, "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {"id": "A"}}]}})"));
    folder.write("tokenizer_config.json", R"({"eos_token": "<|endoftext|>"})");
  }

  test::ScratchFolder folder;
};

TEST_F(HostPublicTokenizer, EncodesAndDecodesAndKnowsItsSpecialTokens) {
  const Tokenizer tokenizer = Tokenizer::load(folder.path());
  EXPECT_EQ(tokenizer.encode("ab12"), (Ids{test::kTurnStart, 257, 262}));
  EXPECT_EQ(tokenizer.encode("ab12", /*add_special_tokens=*/false), (Ids{257, 262}));
  EXPECT_EQ(tokenizer.decode(Ids{257, 9999, test::kEndOfText}), "ab<|endoftext|>");
  EXPECT_EQ(tokenizer.size(), 269);
  EXPECT_EQ(tokenizer.token_id("<|im_end|>"), test::kTurnEnd);
  EXPECT_EQ(tokenizer.token_id("<|other|>"), std::nullopt);
  EXPECT_EQ(tokenizer.special_tokens().at("eos_token"), "<|endoftext|>");
  EXPECT_EQ(tokenizer.end_of_text(), test::kEndOfText);
}

TEST_F(HostPublicTokenizer, AppliesTheModelsChatTemplate) {
  const std::vector<ChatMessage> chat{{"user", "ab"}};
  EXPECT_TRUE(test::fails_with([&] { Tokenizer::load(folder.path()).render_chat(chat); },
                               {"no chat template", "--chat-template chatml"}));
  folder.write("chat_template.jinja",
               "{% for m in messages %}{{ m.role + m.content + eos_token }}{% endfor %}"
               "{% if add_generation_prompt %}{{ strftime_now('%d') }}{% endif %}");
  const Tokenizer tokenizer = Tokenizer::load(folder.path());
  EXPECT_EQ(tokenizer.render_chat(chat), "userab<|endoftext|>");
  EXPECT_EQ(tokenizer.apply_chat_template(chat, {.add_generation_prompt = true, .today = std::tm{.tm_mday = 12}}),
            (Ids{'u', 's', 'e', 'r', 257, test::kEndOfText, 262}));
}

TEST_F(HostPublicTokenizer, TakesToolsAndWholeMessagesAsJsonAndChoosesTheTemplateByName) {
  folder.write("tokenizer_config.json", R"({"chat_template": [{"name": "default", "template": "{{ messages }}{{ n }}"},
                                                              {"name": "tool_use", "template": "{{ tools }}"}]})");
  const char* messages = R"([{"role": "assistant", "calls": [1.0, null]}])";
  EXPECT_EQ(Tokenizer::load(folder.path()).render_json_chat(messages, {.variables = R"({"n": 2})"}),
            "[{'role': 'assistant', 'calls': [1.0, None]}]2");
  EXPECT_EQ(Tokenizer::load(folder.path()).render_json_chat(messages, {.tools = R"([{"b": 1, "a": 2}])"}),
            "[{'b': 1, 'a': 2}]");

  folder.write("chat_template.jinja", "bc");
  EXPECT_EQ(Tokenizer::load(folder.path()).apply_chat_template_to_json(messages, {.tools = "[]"}), Ids{256});
  folder.write("additional_chat_templates/tool_use.jinja", "ab");
  const Tokenizer tokenizer = Tokenizer::load(folder.path());
  EXPECT_EQ(tokenizer.apply_chat_template_to_json(messages, {.tools = "[]"}), Ids{257});
  EXPECT_TRUE(test::fails_with([&] { tokenizer.render_json_chat("{}"); }, {"Make them an array"}));
  EXPECT_TRUE(test::fails_with([&] { tokenizer.render_json_chat("[]", {.tools = "{}"}); }, {"ChatOptions::tools"}));
}

TEST_F(HostPublicTokenizer, AnotherChatTemplateLeavesNoStaleOneAndStopsGeneration) {
  folder.write("tokenizer_config.json", R"({"eos_token": "<|endoftext|>", "chat_template": "stale"})");
  folder.write("additional_chat_templates/tool_use.jinja", "stale");
  const Tokenizer base = Tokenizer::load(folder.path()), tuned = base.with_chat_template("chatml");
  EXPECT_EQ(tuned.render_chat({{"user", "a"}}), "<|im_start|><|im_start|>user\na<|im_end|>\n");
  for (const auto& [name, contents] : tuned.files()) EXPECT_EQ(contents.find("stale"), std::string::npos) << name;
  EXPECT_EQ(tuned.stop_tokens().back(), test::kTurnEnd);
  EXPECT_EQ(base.stop_tokens(), Ids{test::kEndOfText});

  const std::string source = "{% for m in messages %}{{ m.content }}<|im_start|>{% endfor %}";
  const Tokenizer own = base.with_chat_template(folder.write("own.jinja", "\xEF\xBB\xBF" + source));
  EXPECT_EQ(own.files().at("chat_template.jinja"), source);
  EXPECT_EQ(own.stop_tokens().back(), test::kTurnStart);
}

TEST_F(HostPublicTokenizer, ChatMlEndsAnswersWithTheEndOfTextIfItsMarkersAreNoTokens) {
  folder.write(
      "tokenizer.json",
      test::small_tokenizer(R"({"added_tokens": [{"id": 266, "content": "<|endoftext|>", "special": true}]})"));
  EXPECT_EQ(
      Tokenizer::load(folder.path()).with_chat_template("chatml").render_chat({{"user", "q"}, {"assistant", "a"}}),
      "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|><|endoftext|>\n");
}

TEST_F(HostPublicTokenizer, RefusesAFileThatIsNoChatTemplate) {
  const auto refuses = [&](const Path& file, std::string_view why) {
    return test::fails_with([&] { Tokenizer::load(folder.path()).with_chat_template(file); }, {file.native(), why});
  };
  EXPECT_TRUE(refuses("ChatML", "a Jinja file, or chatml"));
  EXPECT_TRUE(refuses(folder / "tokenizer_config.json", "is JSON"));
  EXPECT_TRUE(refuses(folder.write("notes.txt", "words"), "never reads the messages"));
  EXPECT_TRUE(refuses(folder.write("open.jinja", "{% for m in messages %}"), "not closed"));
}

TEST_F(HostPublicTokenizer, ReadsBytesOnlyForAModelWhoseVocabularyTheyAre) {
  EXPECT_EQ(Tokenizer::load("gpt-nano").encode("ab"), (Ids{'a', 'b'}));
  EXPECT_TRUE(test::fails_with([] { Tokenizer::load("gpt2"); }, {"gpt2 has no tokenizer.json"}));
}

}  // namespace
}  // namespace fsdp
