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
  EXPECT_TRUE(test::fails_with([&] { Tokenizer::load(folder.path()).render_chat(chat); }, {"no chat template"}));
  folder.write("chat_template.jinja",
               "{% for m in messages %}{{ m.role + m.content + eos_token }}{% endfor %}"
               "{% if add_generation_prompt %}{{ strftime_now('%d') }}{% endif %}");
  const Tokenizer tokenizer = Tokenizer::load(folder.path());
  EXPECT_EQ(tokenizer.render_chat(chat), "userab<|endoftext|>");
  EXPECT_EQ(tokenizer.apply_chat_template(chat, {.add_generation_prompt = true, .today = std::tm{.tm_mday = 12}}),
            (Ids{'u', 's', 'e', 'r', 257, test::kEndOfText, 262}));
}

TEST_F(HostPublicTokenizer, ReadsBytesOnlyForAModelWhoseVocabularyTheyAre) {
  EXPECT_EQ(Tokenizer::load("gpt-nano").encode("ab"), (Ids{'a', 'b'}));
  EXPECT_TRUE(test::fails_with([] { Tokenizer::load("gpt2"); }, {"gpt2 has no tokenizer.json"}));
}

}  // namespace
}  // namespace fsdp
