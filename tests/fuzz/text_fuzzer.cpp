#include "io/text.h"
#include "tests/fuzz/harness.h"

void fsdp::test::fuzz(std::string_view input) {
  std::string text;
  decode_text(input, "input", [&](std::string_view piece) { text += piece; });
  insist(text.find('\r') == std::string::npos, "lines end in line feeds");
  const TextForm form = detect_text_form(input, "input");
  insist(!form.plain() || text == input.substr(form.mark_bytes), "plain text is used as it is");
}
