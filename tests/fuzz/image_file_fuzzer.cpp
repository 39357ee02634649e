#include "data/images/image_file.h"
#include "tests/fuzz/harness.h"

// Only the checks are ours. Decoding is stb's, whose library is not instrumented.
void fsdp::test::fuzz(std::string_view input) {
  const data::ImageFile file(file_with(input));
  insist(file.contents() == input, "the file is read whole");
  insist(input.find("IEND") != input.npos || input.find("\xff\xd9") != input.npos, "an image has an end");
}
