#include "data/images/idx_file.h"
#include "tests/fuzz/harness.h"

void fsdp::test::fuzz(std::string_view input) {
  const auto file = data::IdxFile::open(file_with(input));
  insist(!file.shape.empty() && file.shape.size() <= 4, "there are one to four dimensions");
  size_t numel = 1;
  for (const int64_t size : file.shape) numel *= size;
  insist(numel > 0 && numel == file.values.size(), "the values fill the shape");
  insist(input.starts_with("\x1f\x8b") || input.ends_with(file.values.text()), "a plain file ends with its values");
}
