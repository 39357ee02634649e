#include "data/tokenizer/tokenizer.h"
#include "tests/fuzz/harness.h"

/// The first line is a tokenizer.json, and the rest a text for it.
void fsdp::test::fuzz(std::string_view input) {
  const std::string_view json = input.substr(0, input.find('\n'));
  const std::string_view text = input.substr(json.size());
  const data::Tokenizer tokenizer(json, "input");
  const std::vector<int32_t> whole = tokenizer.encode(text);
  for (const int32_t token : whole) insist(!tokenizer.decode(token).empty(), "every token has bytes");
  tokenizer.decode(whole);
  if (tokenizer.is_bytes()) return;

  std::vector<int32_t> pieces;
  for (size_t at = 0; at < text.size();) {
    const size_t cut = tokenizer.next_cut(text, at + 16);
    const data::Place place = at == 0 ? data::Place::kStart : data::Place::kContinued;
    for (const int32_t token : tokenizer.encode(text.substr(at, cut - at), place)) pieces.push_back(token);
    at = cut;
  }
  insist(pieces == whole, "cuts change no token");
}
