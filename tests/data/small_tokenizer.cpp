#include "tests/data/small_tokenizer.h"

#include <nlohmann/json.hpp>

#include "data/tokenizer/spec.h"

namespace fsdp::test {

std::string small_tokenizer(std::string_view patch) {
  auto file = nlohmann::json::parse(data::byte_tokenizer_json());
  file["pre_tokenizer"]["use_regex"] = true;
  int id = data::kByteTokens;
  for (std::string merge : {"b c", "a b", "a a", "Ġ a", "Ċ Ċ", ". Ċ", "1 2", "' s", "Ã ©", "ab c"}) {
    file["model"]["merges"].push_back(merge);
    file["model"]["vocab"][merge.erase(merge.find(' '), 1)] = id++;
  }
  for (const char* content : {"<|endoftext|>", "<|im_start|>", "<|im_end|>"}) {
    file["added_tokens"].push_back({{"id", id++}, {"content", content}, {"special", true}});
  }
  file.merge_patch(nlohmann::json::parse(patch));
  return file.dump();
}

}  // namespace fsdp::test
