#include <fmt/core.h>

#include <cstring>
#include <set>

#include "data/data.h"
#include "data/text_encoding.h"
#include "tests/data/small_tokenizer.h"
#include "tests/data/token_files.h"
#include "tests/support/expect.h"
#include "tests/support/log_book.h"
#include "tests/support/ranks.h"

namespace fsdp::data {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using Tokens = std::vector<int32_t>;

Tokens all_of(const TokenStream& stream) {
  Tokens tokens(stream.size());
  stream.read(0, tokens, kMaxVocabulary);
  return tokens;
}

/// A line for each record. Targets are in upper case, and a token that is no letter is a dot.
std::string show(const Records& records) {
  std::string shown;
  for (int64_t i = 0; i < records.size(); ++i) {
    for (const MarkedToken token : records[i]) {
      const bool letter = token.id() >= 'a' && token.id() <= 'z';
      shown += letter ? static_cast<char>(token.is_target() ? token.id() - 'a' + 'A' : token.id()) : '.';
    }
    shown += '\n';
  }
  return shown;
}

class HostData : public testing::Test {
 protected:
  HostData() { folder.write("model/config.json", R"({"model_type": "gpt2"})"); }

  /// In pieces of a few bytes, so that all but the shortest files go through the cache.
  Data open(const Path& name, std::string_view contents, int ranks = 1) const {
    return open_all({folder.write(name, contents)}, ranks);
  }

  Data open_all(const std::vector<std::string>& paths, int ranks = 1) const {
    std::optional<Data> data;
    test::run_ranks(ranks, [&](const test::Rank& rank) {
      ModelTokenizer model(models::ModelSource::find(folder / "model"), 300, {});
      const CacheOptions cache{folder / "cache", 1 + rank.index() % 2, rank.index() == 0, /*piece_bytes=*/20,
                               log.logger(rank.index()).once()};
      Data mine = open_data(paths, model, rank.communicator.host(), {format, {}, cache}).data;
      if (rank.index() == ranks - 1) data = std::move(mine);
    });
    return *data;
  }

  Tokens stream(std::string_view text, int ranks = 1) const {
    return all_of(std::get<TokenStream>(open("text.txt", text, ranks)));
  }
  Records records(std::string_view lines, int ranks = 1) const {
    return std::get<Records>(open("my data.JSONL", lines, ranks));
  }
  std::vector<Path> cached() const { return {fs::directory_iterator(folder / "cache"), {}}; }
  void use_small_tokenizer(std::string_view patch = "{}") const {
    folder.write("model/tokenizer.json", test::small_tokenizer(patch));
  }

  static std::string prose() {
    std::string text;
    for (int i = 0; i < 150; ++i) text += "abc's " + std::to_string(i) + " é.\n\n";
    return text;
  }

  /// The first record's tokens with | between them, and a * before each target.
  std::string spelled(std::string_view line) const {
    const Tokenizer tokenizer(test::small_tokenizer(), "file");
    const Records all = records(line);
    std::string shown;
    for (const MarkedToken token : all[0]) {
      shown +=
          fmt::format("{}{}{}", shown.empty() ? "" : "|", token.is_target() ? "*" : "", tokenizer.decode(token.id()));
    }
    return shown;
  }
  bool logged(std::string_view part) const { return log.str().find(part) != std::string::npos; }

  test::ScratchFolder folder;
  mutable test::LogBook log;
  std::optional<Format> format;
};

TEST_F(HostData, TextGivesTheSameBytesHoweverItWasSaved) {
  const Tokens clean{'a', '\n', 0xC3, 0xA9, '\n'};
  EXPECT_EQ(stream("a\né\n"), clean);
  EXPECT_EQ(all_of(std::get<TokenStream>(open("no extension", "a\né\n"))), clean);
  EXPECT_EQ(all_of(std::get<TokenStream>(open("upper.BIN", "a\0"s))), Tokens{'a'});
  EXPECT_EQ(stream("\xEF\xBB\xBF"s + "a\né\n"), clean);
  EXPECT_EQ(stream("a\r\né\r\n"), clean);
  EXPECT_EQ(stream("\xFF\xFE"s + "a\0\r\0\n\0\xE9\0\r\0\n\0"s), clean);
}

TEST_F(HostData, BadTextIsNamedWithItsCause) {
  EXPECT_TRUE(test::fails_with([&] { stream(""); }, {"text.txt", "is empty"}));
  EXPECT_TRUE(test::fails_with([&] { stream("\xEF\xBB\xBF"); }, {"text.txt", "is empty"}));
  EXPECT_TRUE(test::fails_with([&] { stream("\1\0\2\0"s); }, {"text.txt", ".bin"}));
  EXPECT_TRUE(test::fails_with([&] { stream("\x1F\x8B\x08..."); }, {"text.txt", "gzip"}));
  use_small_tokenizer();
  EXPECT_TRUE(test::fails_with([&] { stream(prose() + "caf\xE9", 2); }, {"text.txt, line 301", "UTF-8"}));
  EXPECT_TRUE(test::fails_with([&] { stream(std::string(5 << 20, 'a')); }, {"text.txt, line 1", "no word ends"}));
}

TEST_F(HostData, AnyNumberOfRanksGivesTheTokensOfTheWholeText) {
  use_small_tokenizer(R"({"post_processor": {"type": "TemplateProcessing", "special_tokens": {"e": {"ids": [266]}},
                          "single": [{"SpecialToken": {"id": "e"}}, {"Sequence": {}}]}})");
  const Tokens whole = Tokenizer(test::small_tokenizer(), "file").encode("<|endoftext|>" + prose());
  for (const int ranks : {1, 2, 3, 5}) {
    fs::remove_all(folder / "cache");
    EXPECT_EQ(stream(prose(), ranks), whole) << ranks;
    EXPECT_EQ(cached().size(), 1);
  }
}

TEST_F(HostData, TheCacheServesOnlyASoundEntryForTheSameTextAndTokenizer) {
  use_small_tokenizer();
  const Tokens first = stream(prose());
  const Path entry = cached().at(0);
  const auto long_ago = fs::last_write_time(entry) - std::chrono::hours(2);
  fs::last_write_time(entry, long_ago);
  EXPECT_EQ(stream(prose(), 2), first);
  EXPECT_EQ(fs::last_write_time(entry), long_ago);

  fs::last_write_time(folder.write("cache/killed.partial", ""), long_ago);
  const Path live = folder.write("cache/live.partial", "");
  for (const std::string& damaged : {test::file_contents(entry).replace(40, 1, "?"), "cut"s}) {
    write_file(entry, damaged);
    EXPECT_EQ(stream(prose(), 3), first);
  }
  EXPECT_TRUE(fs::remove(live));
  EXPECT_EQ(cached(), std::vector{entry});

  EXPECT_NE(stream(prose().replace(900, 1, "z")), first);
  use_small_tokenizer(R"({"model": {"ignore_merges": true}})");
  EXPECT_NE(stream(prose()), first);
  EXPECT_EQ(cached().size(), 3);
}

TEST_F(HostData, RecordsAreTheSameHoweverTheyWereSaved) {
  const std::string first = R"({"text": "one"})";
  const std::string second = R"({"id": [1, {}], "prompt": "two", "completion": "three", "text": null})";
  const std::string lines = first + "\n" + second;
  std::string utf16 = "\xFF\xFE";
  for (const char letter : lines) utf16 += {letter, '\0'};
  const std::string windows = "\xEF\xBB\xBF" + first + "\r\n\r\n \t\r\n" + second;
  for (const std::string& saved : {lines, lines + "\n", windows, utf16}) {
    for (const int ranks : {1, 3}) {
      fs::remove_all(folder / "cache");
      EXPECT_EQ(show(records(saved, ranks)), "oNE.\ntwoTHREE.\n");
    }
  }
}

TEST_F(HostData, ABadRecordIsNamedByItsLineAndLeavesNothingInTheCache) {
  const std::vector<std::pair<std::string, std::string_view>> cases{{R"({"text": "a",})", "not valid JSON: column 14"},
                                                                    {R"({"text": "a"})"s + '\1', "not valid JSON"},
                                                                    {R"({"text": "\ud83d"})", "surrogate"},
                                                                    {"{\"text\": \"caf\xE9\"}", "UTF-8"},
                                                                    {R"({"text": "a", "text": "b"})", "twice"},
                                                                    {R"({"body": "a"})", "body"}};
  const std::string good = "{\"text\": \"a good record\"}\n\n";
  for (const auto& each : cases) {
    const std::string lines = fmt::format("{0}{0}{1}\n{0}bad too", good, each.first);
    EXPECT_TRUE(test::fails_with([&] { records(lines); }, {"my data.JSONL, line 5", each.second}));
  }
  EXPECT_TRUE(test::fails_with([&] { records(good + std::string(70'000, ' ') + "{\"text\": \"a\"}\0b"s, 2); },
                               {"line 3", "zero byte"}));
  EXPECT_EQ(cached(), std::vector<Path>());
  EXPECT_TRUE(test::fails_with([&] { records("\n\n"); }, {"is empty"}));
}

TEST_F(HostData, RecordsNeedAnEndOfTextAndOnlyChatsATemplate) {
  const std::string text = R"({"text": "x"})";
  const std::string chat = R"({"messages": [{"role": "assistant", "content": "x"}]})";
  use_small_tokenizer();
  EXPECT_TRUE(test::fails_with([&] { records(text); }, {"no end-of-text token", "eos_token"}));
  folder.write("model/generation_config.json", R"({"eos_token_id": "268"})");
  EXPECT_TRUE(test::fails_with([&] { records(text); }, {"eos_token_id", "whole number"}));
  folder.write("model/generation_config.json", R"({"eos_token_id": [268, 266]})");
  EXPECT_EQ(records(text)[0].back().id(), test::kTurnEnd);
  folder.write("model/tokenizer_config.json", R"({"eos_token": {"content": "<|endoftext|>"}})");
  EXPECT_EQ(records(text)[0].back().id(), test::kEndOfText);

  EXPECT_TRUE(test::fails_with([&] { records(chat); }, {"line 1", "no chat template"}));
  folder.write("model/chat_template.jinja", "{% include 'other' %}");
  EXPECT_EQ(show(records(text)), "x.\n");
  EXPECT_TRUE(test::fails_with([&] { records(chat); }, {"chat_template.jinja", "'include'"}));
}

TEST_F(HostData, CountsTheRecordsThatLoseTargets) {
  const Records all = records(R"({"text": "fits"}
                                 {"text": "toolong"}
                                 {"prompt": "prompt", "completion": "a"}
                                 {"text": "none", "weight": 0})");
  const std::string losses = all.describe_losses(4);
  for (const char* part : {"2 of the 4 records", "--seq-len 4", "2 are left with no target", "needs 7"}) {
    EXPECT_NE(losses.find(part), std::string::npos) << losses;
  }
}

TEST_F(HostData, SeveralFilesAreReadEndToEnd) {
  const std::string text = folder.write("a.txt", "ab"),
                    tokens = folder.write("b.bin", test::pack<uint16_t>({300, 7, 8}));
  const auto joined = std::get<TokenStream>(open_all({text, tokens, text}, 2));
  EXPECT_EQ(all_of(joined), (Tokens{'a', 'b', 300, 7, 8, 'a', 'b'}));
  EXPECT_EQ(all_of(joined.slice(3, 3, "part")), (Tokens{7, 8, 'a'}));
  const std::string one = folder.write("1.jsonl", R"({"text": "one"})"), two = folder.write("2", R"({"text": "two"})");
  EXPECT_EQ(show(std::get<Records>(open_all({two, one}, 3))), "tWO.\noNE.\n");
  EXPECT_TRUE(test::fails_with([&] { open_all({one, text}); }, {"1.jsonl", "a.txt", "cannot be mixed"}));
}

TEST_F(HostData, ContentsDecideHowAFileIsReadAndTheLogSaysHow) {
  const std::string lines = "\n"s + R"({"prompt": "a", "completion": "b", "id": 1, "gone": null})" + "\n" +
                            R"({"messages": [{"role": "assistant", "content": "c", "mood": "calm"}]})";
  for (const char* name : {"chats.jsonl.txt", "chats", "chats.csv", "chats.bin"}) {  // All but the first are cached.
    EXPECT_EQ(std::get<Records>(open(name, lines)).size(), 2);
    EXPECT_TRUE(logged(name + " as JSON Lines: 1 completion, 1 chat. Unused keys: 'id', 'messages.mood'\n"s))
        << log.str();
  }
  EXPECT_TRUE(test::fails_with([&] { open("titled", "My chats" + lines); }, {"line 1", "--format text"}));
  EXPECT_EQ(all_of(std::get<TokenStream>(open("shard", test::llmc_header(20240801, 7, 1) + "\1\0\1\0"s))),
            Tokens{65537});
  for (const char* prose :
       {"Well, well\nAye, aye\nNo, no\n", "{ int a; }\n", "[1] A note\n", "Question,\nthen, text\n"}) {
    EXPECT_EQ(stream(prose).size(), std::strlen(prose));
  }
  EXPECT_TRUE(logged("text.txt as plain text: 11 bytes"));
}

TEST_F(HostData, CarriageReturnsThatBeginLateAreDroppedToo) {
  const std::string start(70'000, 'a');
  EXPECT_TRUE(stream(start + "\r\nb") == stream(start + "\nb"));
}

TEST_F(HostData, KeysThatSayWhatToLearnAreHonoured) {
  folder.write("model/chat_template.jinja",
               "{% if brief %}brief{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content "
               "}}<|im_end|>{% endfor %}");
  const auto chat = [&](std::string_view in_turn, std::string_view in_record = "") {
    return show(records(fmt::format(
        R"({{"messages": [{{"role": "assistant", "content": "bad"{}}}, {{"role": "assistant", "content": "good"}}]{}}})",
        in_turn, in_record)));
  };
  const std::string header = "..im.start..assistant.", end = "..im.end..", learnt_end = "..IM.END..";
  const std::string zero_byte = ".\n";
  const std::string both = header + "BAD" + learnt_end + header + "GOOD" + learnt_end + zero_byte;
  for (const char* key : {"", R"(, "weight": 1.0)", R"(, "train": true)", R"(, "masked": false)"})
    EXPECT_EQ(chat(key), both);
  for (const char* key : {R"(, "weight": 0)", R"(, "train": false)", R"(, "masked": true)"}) {
    EXPECT_EQ(chat(key), fmt::format("{0}bad{1}{0}GOOD{2}{3}", header, end, learnt_end, zero_byte)) << key;
  }
  EXPECT_EQ(chat("", R"(, "weight": 0)"), header + "bad" + end + header + "good" + end + zero_byte);
  EXPECT_EQ(chat("", R"(, "system": "rules")"), "..im.start..system.rules" + end + both);
  EXPECT_EQ(chat("", R"(, "chat_template_kwargs": {"brief": true})"), "brief" + both);
  EXPECT_EQ(chat(R"(, "function_call": null)", R"(, "label": true, "tools": [], "system": "")"), both);
}

TEST_F(HostData, SpecialTokensThatTheDataHasAreNotDoubled) {
  use_small_tokenizer(R"({"post_processor": {"type": "TemplateProcessing", "special_tokens": {"s": {"ids": [267]}},
                          "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {}}]}})");
  folder.write("model/tokenizer_config.json", R"({"eos_token": "<|endoftext|>"})");
  for (const char* line :
       {R"({"text": "xy"})", R"({"text": "<|im_start|>xy<|endoftext|>"})", R"({"text": "xy<|endoftext|>\n"})"}) {
    EXPECT_EQ(spelled(line), "<|im_start|>|*x|*y|*<|endoftext|>") << line;
  }
  EXPECT_EQ(spelled(R"({"prompt": "<|im_start|>x", "completion": "y<|endoftext|>"})"),
            "<|im_start|>|x|*y|*<|endoftext|>");
  EXPECT_EQ(stream("<|im_start|>x"), stream("x"));
  folder.write("model/chat_template.jinja",
               "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}");
  EXPECT_TRUE(
      spelled(R"({"messages": [{"role": "assistant", "content": "x<|im_end|>"}]})").ends_with("\n|*x|*<|im_end|>"));
}

TEST_F(HostData, APromptAndItsCompletionHaveTheTokensOfTheJoinedText) {
  use_small_tokenizer();
  folder.write("model/tokenizer_config.json", R"({"eos_token": "<|endoftext|>"})");
  EXPECT_EQ(spelled(R"({"prompt": "x ", "completion": "a."})"), "x|* a|*.|*<|endoftext|>");
  EXPECT_EQ(spelled(R"({"prompt": "x", "completion": " a."})"), "x|* a|*.|*<|endoftext|>");
  EXPECT_EQ(spelled(R"({"prompt": "x\n\n", "completion": "y"})"), "x|\n|\n|*y|*<|endoftext|>");
  EXPECT_EQ(spelled(R"({"prompt": "xy", "completion": ""})"), "x|y|*<|endoftext|>");
}

TEST_F(HostData, AFractionOfRecordsIsASeededSampleOfTheRightSize) {
  std::string lines;
  for (int i = 0; i < 90; ++i)
    lines += fmt::format(R"({{"text": "{}{}"}}{})", i < 63 ? 'a' : 'b', char('a' + i % 26), '\n');
  const Records all = records(lines);
  const auto held_by = [&](uint64_t seed) { return show(std::get<Records>(hold_out(all, 0.3, seed).second)); };
  const auto [kept, held_out] = hold_out(all, 0.3, 0);
  EXPECT_EQ(std::get<Records>(kept).size(), 63);
  EXPECT_EQ(std::get<Records>(held_out).size(), 27);
  std::set<const MarkedToken*> seen;
  for (const Data& part : {kept, held_out}) {
    const auto& some = std::get<Records>(part);
    for (int64_t i = 0; i < some.size(); ++i) seen.insert(some[i].data());
    for (const char kind : {'a', 'b'}) EXPECT_NE(show(some).find(kind), std::string::npos);
  }
  EXPECT_EQ(seen.size(), 90);
  EXPECT_EQ(held_by(1), held_by(1));
  EXPECT_NE(held_by(1), held_by(2));
}

TEST_F(HostData, AChatInBytesEndsWithTheTokenThatStopsGeneration) {
  const Records chats = records(R"({"messages": [{"role": "assistant", "content": "yes"}]})");
  EXPECT_TRUE(show(chats).ends_with("YES..IM.END...\n")) << show(chats);
  EXPECT_EQ(chats[0].back().id(), 0);
  EXPECT_TRUE(chats[0].back().is_target());
}

TEST_F(HostData, ACacheThatCannotBeWrittenIsDoneWithout) {
  use_small_tokenizer();
  folder.write("cache", "a file in the folder's place");
  EXPECT_EQ(stream(prose(), 3), Tokenizer(test::small_tokenizer(), "file").encode(prose()));
  EXPECT_TRUE(logged("for this job only"));
}

}  // namespace
}  // namespace fsdp::data
