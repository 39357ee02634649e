#include "data/token_stream.h"
#include "tests/fuzz/harness.h"

void fsdp::test::fuzz(std::string_view input) {
  const auto stream = data::TokenStream::parse(data::SharedBytes::open(file_with(input)), "input");
  insist(stream.size() > 0 && 2 * stream.size() <= std::ssize(input), "tokens lie in the file");
  std::vector<int32_t> tokens(stream.size());
  stream.read(0, tokens, 50'000);
  for (const int32_t token : tokens) insist(token >= 0 && token < 50'000, "tokens are in the vocabulary");
}
