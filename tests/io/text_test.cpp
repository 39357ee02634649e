// Text on its way in (decoding, JSON) and out (quantities, quotations, the log).
#include "io/text.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "fsdp/core/format.h"
#include "io/json.h"
#include "runtime/hash.h"
#include "runtime/log.h"
#include "tests/support/expect.h"
#include "tests/support/log_book.h"

namespace fsdp::test {
namespace {

using namespace std::string_literals;

std::string decoded(std::string_view bytes) {
  std::string text;
  decode_text(bytes, "in.txt", [&](std::string_view piece) { text += piece; });
  return text;
}

/// In little-endian order, or reversed.
template <class Unit>
std::string stored(std::basic_string<Unit> units, bool big_endian = false) {
  std::string bytes(reinterpret_cast<const char*>(units.data()), units.size() * sizeof(Unit));
  for (auto unit = bytes.begin(); big_endian && unit != bytes.end(); unit += sizeof(Unit))
    std::reverse(unit, unit + sizeof(Unit));
  return bytes;
}

TEST(Text, EveryMarkedEncodingBecomesUtf8) {
  const std::string expected = "\u00e9\U0001F600\n";
  EXPECT_EQ(decoded("\uFEFF" + expected), expected);
  for (const bool big_endian : {false, true}) {
    EXPECT_EQ(decoded(stored(u"\uFEFF\u00e9\U0001F600\r\n"s, big_endian)), expected);
    EXPECT_EQ(decoded(stored(U"\uFEFF\u00e9\U0001F600\r\n"s, big_endian)), expected);
  }
  EXPECT_EQ(decoded(""), "");
}

TEST(Text, EveryLineEndingBecomesOneLineFeed) {
  EXPECT_EQ(decoded("a\r\nb\rc\n\r\r\nd"), "a\nb\nc\n\n\nd");
  EXPECT_FALSE(detect_text_form("a\r\n", "in.txt").plain());
  EXPECT_FALSE(detect_text_form(std::string(70'000, 'a') + "\r\n", "in.txt").plain());
  EXPECT_TRUE(detect_text_form("\uFEFFa\n", "in.txt").plain());
}

TEST(Text, PiecesJoinWithoutASeam) {
  for (size_t length = 65533; length <= 65536; ++length) {
    const std::string line(length, 'a');
    EXPECT_TRUE(decoded(line + "\r\nb") == line + "\nb");
    EXPECT_TRUE(decoded(stored(u"\uFEFF" + std::u16string(length, 'a') + u"\r\n\U0001F600")) == line + "\n\U0001F600");
  }
  // The two halves of the last character lie in different pieces.
  EXPECT_TRUE(decoded(stored(u"\uFEFF" + std::u16string(32767, 'a') + u"\U0001F600")).ends_with("a\U0001F600"));
}

TEST(Text, WhatIsNotTextIsRefusedWithARemedy) {
  const std::vector<std::pair<std::string, std::string_view>> cases{
      {"\x1F\x8B\x08", "gzip"},
      {"\x28\xB5\x2F\xFD", "zstd"},
      {"PK\x03\x04", "zip"},
      {"%PDF-1.7", "PDF"},
      {"a\0b\0"s, "byte 1 is zero"},
      {"version https://git-lfs.github.com/spec/v1", "git lfs pull"},
      {stored(u"\uFEFFab"s) + "c", "damaged near byte 7"},
      {stored(u"\uFEFF\xD800-"s), "damaged near byte 4"}};
  for (const auto& each : cases) EXPECT_TRUE(fails_with([&] { decoded(each.first); }, {"in.txt", each.second}));
}

TEST(Text, ASmallFileHasALimit) {
  const ScratchFolder folder;
  const Path path = folder.write("prompt.txt", "ab\r\n");
  EXPECT_EQ(read_text(path, 4), "ab\n");
  EXPECT_TRUE(fails_with([&] { read_text(path, 3); }, {"prompt.txt has 4 B", "is 3 B"}));
}

TEST(JsonObject, MayRepeatAKeyOnlyInAnotherObject) {
  EXPECT_EQ(parse_json_object(R"({"a": {"a": 1, "b": [{"b": 2}]}, "b": 3})", "config")["a"]["b"][0]["b"], 2);
  EXPECT_TRUE(
      fails_with([] { parse_json_object(R"({"a": 1, "b": {}, "\u0061": 2})", "config"); }, {"config", "'a' twice"}));
}

TEST(JsonObject, NestsOnlyToTheLimit) {
  const auto nested = [](size_t depth) {
    return "{\"a\":" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  EXPECT_TRUE(parse_json_object(nested(kMaxJsonDepth), "config").is_object());
  for (const size_t depth : {kMaxJsonDepth + 1, 100000}) {
    EXPECT_TRUE(fails_with([&] { parse_json_object(nested(depth), "config"); }, {"config nests deeper"}));
  }
}

TEST(JsonObject, BadSyntaxIsAnErrorOfThisLibrary) {
  for (const char* text : {"", "{", R"({"a": 1,})", "{} {}", R"({"a": NaN})", R"({"a": 1e999})", "{\"\xFF\": 1}"}) {
    EXPECT_TRUE(fails_with([&] { parse_json_object(text, "config"); }, {"config is not valid JSON"})) << text;
  }
  EXPECT_TRUE(fails_with([] { parse_json_object("[]", "config"); }, {"array", "an object is needed"}));
}

TEST(JsonObject, IsReadFromAFileAsAnEditorSavedIt) {
  const ScratchFolder folder;
  EXPECT_EQ(read_json_object(folder.write("good.json", stored(u"\uFEFF{\"a\": 1}\r\n"s)), 100)["a"], 1);
  const Path bad = folder.write("bad.json", "{\n\"a\" 1}");
  EXPECT_TRUE(fails_with([&] { read_json_object(bad, 100); }, {"bad.json", "line 2", "Correct the file"}));
  EXPECT_TRUE(fails_with([&] { read_json_object(bad, 2); }, {"bad.json", "limit"}));
}

TEST(Format, QuantitiesKeepThreeDigits) {
  EXPECT_EQ(format_bytes(512), "512 B");
  EXPECT_EQ(format_bytes(3 << 19), "1.50 MiB");
  EXPECT_EQ(format_count(12345), "12.3k");
  EXPECT_EQ(format_count(9996), "10.0k");
  EXPECT_EQ(format_count(999600), "1.00M");
  EXPECT_EQ(counted(1, "rank"), "1 rank");
  EXPECT_EQ(counted(0, "step"), "0 steps");
  EXPECT_EQ(format_duration(42), "42s");
  EXPECT_EQ(format_duration(59.7), "1m00s");
  EXPECT_EQ(format_duration(7500), "2h05m");
}

TEST(Format, AQuotationIsShortAndCannotSteerATerminal) {
  EXPECT_EQ(quote("a\x1b[2J\n"), "'a\\x1b[2J\\x0a'");
  EXPECT_EQ(quote(std::string(500, 'x')), "'" + std::string(120, 'x') + "...'");
}

TEST(Log, NamesTheRankAndSaysSharedThingsOnce) {
  test::LogBook lines;
  for (const int rank : {0, 3}) lines.logger(rank).once().info("shared {}");
  lines.logger(3).warn("own");
  Logger().error("silent");
  EXPECT_EQ(lines.str(), "[rank 0] shared {}\n[rank 3] warning: own\n");
}

// Seeds must give the same weights in every release, so the hash is pinned to XXH64's published values.
TEST(DerivedKeys, NeverChange) {
  EXPECT_EQ(derive_key(0, ""), 0xef46db3751d8e999);
  EXPECT_EQ(derive_key(0, "abc"), 0x44bc2cf5ad770999U);
  EXPECT_EQ(derive_key(7, 0x0201), derive_key(7, "\1\2\0\0\0\0\0\0"s));
  EXPECT_NE(derive_key(7, "abc"), derive_key(8, "abc"));
}

}  // namespace
}  // namespace fsdp::test
