#include "data/data_format.h"
#include "data/json_lines.h"
#include "data/records.h"
#include "tests/fuzz/harness.h"

void fsdp::test::fuzz(std::string_view input) {
  using namespace data;
  constexpr const char* kTemplate =
      "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}"
      "{{ m.content | trim }}{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}<|im_end|>{% endfor %}"
      "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
  static const Tokenizer tokenizer(byte_tokenizer_json(), "bytes");
  static const JsonLinesEncoding encoding(tokenizer, 0, {ChatFormat({kTemplate}, tokenizer, {})});

  if (holds_tokens(input, "input.bin") || recognise_text(input, "input") != Format::kJsonLines) return;
  const TextFile file{"input", SharedBytes::adopt(std::string(input))};
  const Records records(SharedBytes::adopt(encoding.encode(file, 0, input.size())), "input");
  insist(!JsonLinesEncoding::describe(records).empty(), "the log says how records were read");
  for (int64_t i = 0; i < records.size(); ++i) {
    insist(!records[i].empty() && !records[i].front().is_target(), "a record starts with an input");
    insist(records.cut(i, 8).size() <= 9, "a cut record fits");
  }
}
