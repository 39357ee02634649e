#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fsdp::test {

template <class Token>
std::string pack(const std::vector<int32_t>& tokens) {
  const std::vector<Token> narrow(tokens.begin(), tokens.end());
  return {reinterpret_cast<const char*>(narrow.data()), narrow.size() * sizeof(Token)};
}

inline std::string llmc_header(int32_t magic, int32_t version, int32_t tokens) {
  std::string header = pack<int32_t>({magic, version, tokens});
  header.resize(1024);
  return header;
}

}  // namespace fsdp::test
