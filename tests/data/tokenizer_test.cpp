// Cases small enough to work out on paper. tests/parity compares whole texts with Hugging Face's library.
#include "data/tokenizer/tokenizer.h"

#include "tests/data/small_tokenizer.h"
#include "tests/support/expect.h"

namespace fsdp::data {
namespace {

using Tokens = std::vector<int32_t>;
enum : int32_t { kBc = 256, kAb, kAa, kSpaceA, kBlankLine, kFullStop, kTwelve, kPossessive, kEAcute, kAbc };

constexpr const char* kLlamaLike = R"json({"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence",
  "pretokenizers": [{"type": "Split", "behavior": "Isolated", "pattern": {"Regex": ")json"
                                   R"json((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1,3})json"
                                   R"json(| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"}},
  {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]},
  "added_tokens": [{"id": 266, "content": "é a", "normalized": true}, {"id": 267, "content": "c.1", "special": true}]})json";

Tokens encode(std::string_view text, std::string_view patch = "{}") {
  return Tokenizer(test::small_tokenizer(patch), "file").encode(text);
}

TEST(HostTokenizer, MergesByRankAndThenFromTheLeft) {
  EXPECT_EQ(encode("abc"), (Tokens{'a', kBc}));
  EXPECT_EQ(encode("abc", R"({"model": {"ignore_merges": true}})"), Tokens{kAbc});
  EXPECT_EQ(encode("abc", R"({"model": {"merges": [["a", "b"], ["ab", "c"]]}})"), Tokens{kAbc});
  EXPECT_EQ(encode("aaaaab"), (Tokens{kAa, kAa, kAb}));
  EXPECT_EQ(encode(std::string(100'000, 'a')), Tokens(50'000, kAa));
  EXPECT_EQ(encode("azb", R"({"added_tokens": [], "model": {"vocab": {"z": null}}})"), Tokens{kAb});
  EXPECT_EQ(encode(""), Tokens{});
}

TEST(HostTokenizer, NeverMergesAcrossWords) {
  EXPECT_EQ(encode("a's  a.\n\n"), (Tokens{'a', kPossessive, ' ', kSpaceA, '.', kBlankLine}));
  EXPECT_EQ(encode("a.\n3312", kLlamaLike), (Tokens{'a', kFullStop, '3', '3', '1', '2'}));
  EXPECT_EQ(encode("12", R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
    {"type": "Digits", "individual_digits": true}, {"type": "ByteLevel", "add_prefix_space": false}]}})"),
            (Tokens{'1', '2'}));
}

TEST(HostTokenizer, FindsAddedTokensBeforeAndAfterNormalizing) {
  EXPECT_EQ(encode("a<|im_end|><|im_b"), (Tokens{'a', test::kTurnEnd, '<', '|', 'i', 'm', '_', 'b'}));
  EXPECT_EQ(encode("xyxyz", R"({"added_tokens": [{"id": 266, "content": "xy"}, {"id": 267, "content": "xyz"}]})"),
            (Tokens{266, 267}));
  EXPECT_EQ(encode("e\u0301e\u0301 a", kLlamaLike), (Tokens{kEAcute, 266}));
  EXPECT_EQ(encode("e\u0301"), (Tokens{'e', 0xCC, 0x81}));
}

TEST(HostTokenizer, CuttingATextChangesNoToken) {
  const std::vector<std::string> parts{"a", "b",  "c", " ", " ",      "\n",     ".",          "1",
                                       "2", "'s", "é", "e", "\u0301", "\u0958", "<|im_end|>", "字"};
  std::string text;
  for (const int32_t part : test::random_ids(3000, 16, 1)) text += parts[part];
  for (const char* patch : {"{}", kLlamaLike}) {
    const Tokenizer tokenizer(test::small_tokenizer(patch), "file");
    Tokens pieces;
    int cuts = 0;
    for (size_t at = 0; at < text.size(); ++cuts) {
      const size_t cut = tokenizer.next_cut(text, at + 1);
      for (const int32_t token : tokenizer.encode(text.substr(at, cut - at))) pieces.push_back(token);
      at = cut;
    }
    EXPECT_EQ(pieces, tokenizer.encode(text));
    EXPECT_GT(cuts, 400);
  }
}

TEST(HostTokenizer, DecodesWhatItEncodes) {
  const Tokenizer tokenizer(test::small_tokenizer(), "file");
  const std::string text = "abc's  é\t字 🙂<|endoftext|>\n\n";
  std::string decoded;
  for (const int32_t token : tokenizer.encode(text)) decoded += tokenizer.decode(token);
  EXPECT_EQ(decoded, text);
  EXPECT_EQ(tokenizer.decode(tokenizer.size()), "");
}

TEST(HostTokenizer, OnlyBytesNeedNotBeUtf8) {
  EXPECT_EQ(Tokenizer(byte_tokenizer_json(), "file").encode("a\xFF"), (Tokens{'a', 0xFF}));
  for (const char* text : {"a\xFF", "\xC3", "\xED\xA0\x80", "\xC0\x80"}) {
    EXPECT_TRUE(test::fails_with([&] { encode(text); }, {"UTF-8"}));
  }
  std::string marks = "a";
  for (int i = 0; i < 2000; ++i) marks += "\u0301";
  EXPECT_TRUE(test::fails_with([&] { encode(marks, kLlamaLike); }, {"combining marks"}));
}

TEST(HostTokenizer, RefusesByNameWhatItCouldOnlyApproximate) {
  const std::vector<std::pair<std::string_view, std::string_view>> cases{
      {R"({"normalizer": {"type": "Sequence", "normalizers": [{"type": "Lowercase"}]}})", "'Lowercase'"},
      {R"({"model": {"type": "Unigram"}})", "'Unigram'"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"byte_fallback": true, "vocab": {"z": null}}})", "byte_fallback"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
      {R"({"model": {"unk_token": "?", "vocab": {"z": null}}})", "unk_token"},
      {R"({"model": {"vocab": {"zz": 7}}})", "the id 7"},
      {R"({"model": {"vocab": {"zz": 4000000000}}})", "an id"},
      {R"({"model": {"merges": ["z z"]}})", "'zz'"},
      {R"({"model": {"merges": ["a b", 7]}})", "merge 2"},
      {R"({"pre_tokenizer": null})", "decoder 'ByteLevel'"},
      {R"({"pre_tokenizer": {"type": "Whitespace"}})", "'Whitespace'"},
      {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "ab"}})", "one character"},
      {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "_", "prepend_scheme": "last"}})", "'last'"},
      {R"({"pre_tokenizer": {"type": "Split", "behavior": "Doubled"}})", "'Doubled'"},
      {R"({"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "x\\K"}}})", "has \\K"},
      {R"({"added_tokens": [{"id": 300, "content": "<pad>"}]})", "out of sequence"},
      {R"({"added_tokens": [{"id": 266, "content": ""}]})", "1 to 256 bytes"},
      {R"({"post_processor": {"type": "RobertaProcessing"}})", "'RobertaProcessing'"},
      {R"({"post_processor": {"type": "TemplateProcessing", "single": [{"Sequence": {}}, {}]}})", "after the text"},
      {R"({"decoder": {"type": "WordPiece"}})", "'WordPiece'"}};
  for (const auto& each : cases) {
    EXPECT_TRUE(test::fails_with([&] { encode("", each.first); }, {"file", each.second})) << each.first;
  }
}

}  // namespace
}  // namespace fsdp::data
