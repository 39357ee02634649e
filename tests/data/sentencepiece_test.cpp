// Tokenizers in SentencePiece's style, and patterns, in cases small enough to work out on paper. tests/parity compares
// whole texts with Hugging Face's library.
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "data/tokenizer/tokenizer.h"
#include "tests/support/expect.h"

namespace fsdp::data {
namespace {

using Pieces = std::vector<std::string>;

constexpr const char* kLegacyStages = R"({"pre_tokenizer": null, "normalizer": {"type": "Sequence", "normalizers": [
  {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]}})";

Tokenizer piece_tokenizer(std::string_view patch = "{}") {
  Json file = Json::parse(R"({
    "added_tokens": [{"id": 1, "content": "<s>", "special": true}],
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
    "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
      {"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"unk_token": "<unk>", "fuse_unk": true, "byte_fallback": true,
      "vocab": {"<unk>": 0, "<s>": 1, "▁": 2, "a": 3, "b": 4, "c": 5, "▁a": 6, "ab": 7, "b▁": 8, "▁▁": 9},
      "merges": ["b ▁", "▁ a", "a b", "▁ ▁"]}})");
  for (int byte = 0; byte < kByteTokens; ++byte) file["model"]["vocab"][fmt::format("<0x{:02X}>", byte)] = 10 + byte;
  file.merge_patch(Json::parse(patch));
  return {file.dump(), "file"};
}

Pieces pieces_of(std::string_view text, std::string_view patch = "{}") {
  const Tokenizer tokenizer = piece_tokenizer(patch);
  Pieces pieces;
  for (const int32_t token : tokenizer.encode(text)) pieces.emplace_back(tokenizer.decode(token));
  return pieces;
}

std::string split_by(std::string_view expression) {
  return Json{{"pre_tokenizer", {{"type", "Split"}, {"behavior", "Isolated"}, {"pattern", {{"Regex", expression}}}}}}
      .dump();
}

TEST(HostSentencePiece, EachSchemePutsItsOwnSpacesBeforeText) {
  EXPECT_EQ(pieces_of("a<s>a"), (Pieces{" a", "<s>", "a"}));
  EXPECT_EQ(pieces_of("a<s>a", R"({"pre_tokenizer": {"prepend_scheme": "always"}})"), (Pieces{" a", "<s>", " a"}));
  EXPECT_EQ(pieces_of("a<s>a", R"({"pre_tokenizer": {"prepend_scheme": "never"}})"), (Pieces{"a", "<s>", "a"}));
  EXPECT_EQ(pieces_of(" a"), Pieces{" a"});
  EXPECT_EQ(pieces_of(" a<s>a", kLegacyStages), (Pieces{" ", " a", "<s>", " a"}));
}

TEST(HostSentencePiece, MergesSpanSpacesUnlessTheTextIsSplitThere) {
  EXPECT_EQ(pieces_of("b a"), (Pieces{" ", "b ", "a"}));
  EXPECT_EQ(pieces_of("b a", R"({"pre_tokenizer": {"split": true}})"), (Pieces{" ", "b", " a"}));
}

TEST(HostSentencePiece, ACharacterWithoutATokenIsItsBytesOrUnknown) {
  EXPECT_EQ(pieces_of("aé\n"), (Pieces{" a", "\xC3", "\xA9", "\n"}));
  EXPECT_EQ(pieces_of("aéxa", R"({"model": {"byte_fallback": false}})"), (Pieces{" a", "<unk>", "a"}));
  EXPECT_EQ(pieces_of("aéx", R"({"model": {"byte_fallback": false, "fuse_unk": false}})"),
            (Pieces{" a", "<unk>", "<unk>"}));
}

TEST(HostSentencePiece, AWholeTextLosesTheSpaceThatWasPutBeforeIt) {
  const Tokenizer tokenizer = piece_tokenizer();
  EXPECT_EQ(tokenizer.decode(tokenizer.encode("a é\n a")), "a é\n a");
  EXPECT_EQ(tokenizer.decode(std::vector<int32_t>{1, 6}), "<s> a");
}

TEST(HostSentencePiece, AddedTokensTakeInSpacesOrNeedAWordOfTheirOwn) {
  const auto with = [](std::string_view flag) {
    return fmt::format(R"({{"added_tokens": [{{"id": 5, "content": "c", "special": true, "{}": true}}]}})", flag);
  };
  EXPECT_EQ(pieces_of("a \n c a", with("lstrip")), (Pieces{" a", "c", " a"}));
  EXPECT_EQ(pieces_of("a c\u3000 a", with("rstrip")), (Pieces{" a", " ", "c", "a"}));
  EXPECT_EQ(pieces_of("c ac", R"({"added_tokens": [{"id": 266, "content": "ac", "single_word": true}]})").back(), "ac");
  EXPECT_EQ(pieces_of("éac", R"({"added_tokens": [{"id": 266, "content": "ac", "single_word": true}]})").back(), "c");
}

TEST(HostSentencePiece, AWordThatNoPlaceBreaksTakesNoQuadraticTime) {
  EXPECT_EQ(piece_tokenizer().encode(std::string(200'000, ' ')), std::vector<int32_t>(100'000, 9));
}

TEST(HostSentencePiece, CuttingATextChangesNoToken) {
  const Pieces parts{"a", "b", "c", " ", " ", "\n", ".", "é", "<s>", "\"", "ab", "1"};
  std::string text;
  for (const int32_t part : test::random_ids(700, 12, 1)) text += parts[part];
  for (const std::string& patch : Pieces{"{}", kLegacyStages, R"({"pre_tokenizer": {"prepend_scheme": "always"}})",
                                         R"({"model": {"byte_fallback": false}})", split_by(R"([^\n]{1,3})")}) {
    const Tokenizer tokenizer = piece_tokenizer(patch);
    std::vector<int32_t> pieces;
    int cuts = 0;
    for (size_t at = 0; at < text.size(); ++cuts) {
      const size_t cut = tokenizer.next_cut(text, at + 1);
      const Place place = at == 0 ? Place::kStart : Place::kContinued;
      for (const int32_t token : tokenizer.encode(text.substr(at, cut - at), place)) pieces.push_back(token);
      at = cut;
    }
    EXPECT_EQ(pieces, tokenizer.encode(text)) << patch;
    EXPECT_GT(cuts, 15) << patch;
  }
}

TEST(HostSentencePiece, NoCutFallsWithinAMatchThatBeganFarBack) {
  std::string text = "\"";
  while (text.size() < 3000) text += "a a ";
  const size_t end = text.size();
  text += "\" a a";
  EXPECT_GE(piece_tokenizer(split_by(R"("[^"]*")")).next_cut(text, 2000), end);
}

TEST(HostPattern, RefusesByNameWhatTheTwoEnginesMightMatchDifferently) {
  const std::vector<std::pair<std::string, std::string_view>> cases{{R"((a)\1)", R"(\1)"},
                                                                    {"[[:alpha:]]", "class within"},
                                                                    {"[a-z&&b]", "class within"},
                                                                    {"(?m:.)", "group"},
                                                                    {"(?i:ss)", "'ss'"},
                                                                    {R"((?i)\p{Lu})", "case"},
                                                                    {"(a*)*", "may be empty"},
                                                                    {R"(\xE9)", R"(\x)"},
                                                                    {R"(\p{Emoji})", "property"},
                                                                    {"(a", "closing"},
                                                                    {"a)", "unmatched"},
                                                                    {"[a", "unfinished"},
                                                                    {std::string(99, '('), "deep"},
                                                                    {std::string(9000, 'a'), "longer"}};
  for (const auto& each : cases) {
    EXPECT_TRUE(test::fails_with([&] { const Pattern pattern(each.first); }, {"pattern", each.second})) << each.first;
  }
}

}  // namespace
}  // namespace fsdp::data
