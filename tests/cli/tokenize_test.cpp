// What fsdp tokenize --show prints.
#include <fmt/core.h>

#include <algorithm>

#include "tests/cli/command.h"

namespace fsdp::test {
namespace {

class TokenizeShow : public CommandTest {
 protected:
  std::string show(const std::string& name, std::string_view contents) const {
    folder().write(name, contents);
    const Result result = fsdp(kNoLauncher, "tokenize --model tiny --show --data " + name);
    EXPECT_TRUE(succeeded(result));
    return result.output;
  }
};

TEST_F(TokenizeShow, MarksTargetsAndEscapesWhatATerminalWouldObey) {
  const std::string record = R"({"prompt": "a\n\n  TARGET  \\n ", "completion": "é\u001b[2J\r\u009b\u202e"})";
  EXPECT_EQ(show("one.jsonl", record), R"(record 1: 29 tokens, 13 targets
  context "a\n\n"
  context "  TARGET  \\n "
  TARGET  "é\x1b[2J\r\x9b\u202e\x00"

29 tokens, of which 13 are targets, in 1 record of up to 29
)");
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "tokenize --model tiny --show --json --data one.jsonl"), {"contradict"}));
}

TEST_F(TokenizeShow, PrintsTheStartOfAStreamWithItsBrokenCharactersAndUnknownIds) {
  EXPECT_EQ(show("tokens.bin", std::string("a\0\xC3\0b\0\x2C\1\xC0\0\x9B\0\xF0\0\x9F\0", 16)),
            R"(the stream's first 8 tokens
  context "a"
  TARGET  "\xc3b<id 300>\xc0\x9b\xf0\x9f"

8 tokens
)");
}

TEST_F(TokenizeShow, ShortensLongDataAndKeepsTheEndsOfEachRun) {
  std::string lines = fmt::format(R"({{"prompt": "<{:é<5000}>", "completion": "end"}})", "") + "\n";
  std::string ids = "65", mask = "0";
  for (int i = 1; i < 100; ++i) {
    ids += ", 65";
    mask += i % 2 == 0 ? ", 0" : ", 1";
  }
  for (int i = 0; i < 9; ++i)
    lines += fmt::format(R"({{"input_ids": [{}], "completion_mask": [{}]}})", ids, mask) + "\n";
  const std::string shown = show("long.jsonl", lines);
  for (const char* part : {"context \"<éé", "é\"\n          ... 9402 more bytes\n  context \"é",
                           "é>\"\n  TARGET  \"end", "84 more runs", "record 5:", "in 10 records"}) {
    EXPECT_NE(shown.find(part), std::string::npos) << part << " in " << shown;
  }
  EXPECT_EQ(shown.find("record 6:"), std::string::npos);
}

}  // namespace
}  // namespace fsdp::test
