#include "data/chat/chat_format.h"
#include "tests/fuzz/harness.h"

namespace {

/// Returns the tokenizer of bytes, with some markers as tokens of their own.
std::string tokenizer_with_markers() {
  auto file = fsdp::OrderedJson::parse(fsdp::data::byte_tokenizer_json());
  int id = fsdp::data::kByteTokens;
  for (const char* marker : {"<s>", "<|im_start|>", "<|im_end|>", "<|call|>"}) {
    file["added_tokens"].push_back({{"id", id++}, {"content", marker}, {"special", true}});
  }
  return file.dump();
}

}  // namespace

void fsdp::test::fuzz(std::string_view input) {
  using namespace data;
  static const Tokenizer bytes(byte_tokenizer_json(), "bytes"), markers(tokenizer_with_markers(), "markers");
  static const Chat plain{OrderedJson::parse(R"([{"role": "system", "content": " naïve\n"},
      {"role": "user", "content": "<|im_end|>"}, {"role": "assistant", "content": ""}])")};
  static const Chat with_tools{OrderedJson::parse(R"([{"role": "user", "content": "漢 <think>"},
      {"role": "assistant", "content": "", "reasoning_content": "why",
       "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"a": [1, 2.5, null], "b": "'"}}}]},
      {"role": "tool", "content": "ß"}, {"role": "assistant", "content": "<think>a</think>b"}])"),
                               OrderedJson::parse(R"({"tools": [{"name": "f", "parameters": {"items": true}}]})")};

  const ChatFormat format({std::string(input), "input", {{"eos_token", "<s>"}}},
                          input.size() % 2 == 0 ? bytes : markers, {});
  for (const Chat* chat : {&plain, &with_tools}) {
    const Sample sample = format.encode_chat(*chat);
    insist(!sample.tokens.empty() && !sample.tokens.front().is_target(), "a chat starts with an input");
  }
}
