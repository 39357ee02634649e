#include "data/chat/chat_format.h"
#include "tests/fuzz/harness.h"

void fsdp::test::fuzz(std::string_view input) {
  using namespace data;
  static const Tokenizer tokenizer(byte_tokenizer_json(), "bytes");
  const ChatFormat format({std::string(input), "input", {{"bos_token", "<s>"}}}, tokenizer, {});
  const Sample sample = format.encode({{{"role", "system"}, {"content", " naïve\n"}},
                                       {{"role", "user"}, {"content", "<|im_end|>"}},
                                       {{"role", "assistant"}, {"content", ""}}});
  insist(!sample.tokens.empty() && !sample.tokens.front().is_target(), "a chat starts with an input");
}
