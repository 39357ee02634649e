// Follows a file from its stored bytes to its contents: through gzip, zstd, xz or bzip2, and CSV, TSV, JSON or .npy.
#include <array>

#include "data/data_file.h"
#include "fsdp/core/error.h"
#include "tests/fuzz/harness.h"

namespace fsdp::data {
namespace {

SharedBytes keep_if_small(const Producer& produce) {
  return DataFile::keep_in_memory([&](const Writer& write) {
    size_t bytes = 0;
    produce([&](std::string_view piece) {
      bytes += piece.size();
      if (bytes > size_t{1} << 20) throw Error("the contents are too large to fuzz quickly");
      write(piece);
    });
  });
}

void read_contents(std::string_view input, const char* name) {
  const DataFile file(SharedBytes::adopt(std::string(input)), name);
  const SharedBytes contents = keep_if_small([&](const Writer& write) { file.convert(keep_if_small, write); });
  if (file.is_tokens()) {
    const TokenStream stream = file.as_tokens(contents);
    test::insist(stream.size() * stream.width() <= std::ssize(contents.text()), "tokens lie in the file");
    return stream.check(0, stream.size(), 50'000);
  }
  if (file.format() == Format::kText || file.format() == Format::kJsonLines) return;
  for (std::string_view rest = contents.text(); !rest.empty();) {
    const size_t end = rest.find('\n');
    test::insist(end != rest.npos, "each record ends its line");
    const std::string_view line = rest.substr(0, end);
    test::insist(
        line.empty() || (line.front() == '{' && line.back() == '}') || (line.front() == '[' && line.back() == ']'),
        "a line is blank, or one whole record");
    rest.remove_prefix(end + 1);
  }
}

}  // namespace
}  // namespace fsdp::data

void fsdp::test::fuzz(std::string_view input) {
  // The name decides where the contents cannot.
  constexpr std::array kNames{"input", "input.csv", "input.tsv", "input.json"};
  data::read_contents(input, kNames[input.size() % kNames.size()]);
}
