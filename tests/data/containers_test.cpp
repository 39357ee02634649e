#include <archive.h>
#include <archive_entry.h>
#include <fmt/core.h>

#include "tests/data/data_files.h"
#include "tests/data/token_files.h"

namespace fsdp::data {
namespace {

using namespace std::string_literals;
using Files = std::vector<std::pair<std::string, std::string>>;
using HostContainers = test::DataFiles;

constexpr std::array kCompressions{"gzip", "zstd", "xz", "bzip2"};

const std::string kPairsAsLines = R"({"prompt": "Say \"é\",\nplease; ", "completion": " é|"})"
                                  "\n"
                                  R"({"prompt": "2+2=", "completion": "4"})";
const std::string kPairsAsCsv = "prompt,completion\n\"Say \"\"é\"\",\nplease; \", é|\n2+2=,4\n";

std::string compress(const char* filter, std::string_view contents) {
  std::string packed(contents.size() + 4096, '\0');
  size_t size = 0;
  archive* writer = archive_write_new();
  archive_entry* entry = archive_entry_new();
  archive_entry_set_filetype(entry, AE_IFREG);
  archive_write_add_filter_by_name(writer, filter);
  archive_write_set_format_raw(writer);
  archive_write_open_memory(writer, packed.data(), packed.size(), &size);
  archive_write_header(writer, entry);
  archive_write_data(writer, contents.data(), contents.size());
  EXPECT_EQ(archive_write_free(writer), ARCHIVE_OK);
  archive_entry_free(entry);
  return packed.substr(0, size);
}

/// The text's only character beyond ASCII is é.
std::string in_utf16(std::string_view text) {
  std::string bytes = "\xFF\xFE";
  for (const char letter : text) {
    if (letter == '\n') bytes += "\r\0"s;
    if (letter != '\xC3') bytes += {letter == '\xA9' ? '\xE9' : letter, '\0'};
  }
  return bytes;
}

std::string npy(std::string_view dtype, std::string_view shape, const std::string& values) {
  const std::string header = fmt::format("{{'descr': {}, 'fortran_order': False, 'shape': ({}), }}", dtype, shape);
  return "\x93NUMPY\1\0\x76\0"s + fmt::format("{:117}\n", header) + values;
}

TEST_F(HostContainers, TheSameRecordsGiveTheSameTokensInEveryContainerOnAnyRanks) {
  const std::string first = kPairsAsLines.substr(0, kPairsAsLines.find('\n'));
  const std::string second = "{\n  \"prompt\": \"2+2=\",\n  \"completion\": \"4\"\n}";
  Files files{{"a.csv", kPairsAsCsv},
              {"a.txt", in_utf16(kPairsAsCsv)},
              {"a.tsv", "prompt\tcompletion\n\"Say \"\"é\"\",\nplease; \"\t é|\n2+2=\t4"},
              {"a.json", fmt::format("[\n{},\n{}\n]\n", first, second)},
              {"a", fmt::format(R"([{},{{"prompt":"2+2=","completion":"4"}}])", first)},
              {"a.jsonl", fmt::format("{{\n{}{}", first.substr(1), second)},
              {"a.json", fmt::format("{{\n\"pairs\": [{}, {}]\n}}", first, second)},
              {"a.json", fmt::format(R"({{"data": [{}, {{"prompt":"2+2=","completion":"4"}}]}})", first)},
              {"a.csv.gz", compress("gzip", in_utf16(kPairsAsCsv))}};
  for (const char* filter : kCompressions) {
    files.emplace_back("a", compress(filter, kPairsAsLines));
    files.emplace_back("a.bin", compress(filter, kPairsAsCsv.substr(0, 30)) + compress(filter, kPairsAsCsv.substr(30)));
  }
  const std::string expected = read("clean.jsonl", kPairsAsLines);
  ASSERT_TRUE(expected.ends_with("\n-51 -44 -51 -62 52 0 \n")) << expected;
  for (const int ranks : {1, 2, 3}) {
    std::filesystem::remove_all(options.cache.folder);
    for (const auto& [name, contents] : files) EXPECT_EQ(read(name, contents, ranks), expected) << contents;
  }
  EXPECT_TRUE(logged("a.csv.gz as CSV in UTF-16LE with carriage returns, from gzip: 2 ")) << log.str();
}

TEST_F(HostContainers, TablesAsSpreadsheetsSaveThemGiveTheTokensOfTheCleanOne) {
  const std::string expected = read("clean.jsonl", R"({"prompt": "a b", "completion": "5\" c"})"
                                                   "\n"
                                                   R"({"prompt": "input", "completion": "text"})");
  for (const char* table :
       {"prompt,completion\na b,5\" c\ninput,text",
        "\xEF\xBB\xBF\"prompt\",\"completion\"\r\n\"a b\",\"5\"\" c\"\r\n\"input\",\"text\"\r\n",
        "prompt;completion\ra b;5\" c\rinput;text\r", "prompt|completion\na b|5\" c\ninput|text\n",
        "prompt\tcompletion\na b\t5\" c\ninput\ttext\n", "sep=;\nprompt;completion\na b;5\" c\ninput;text\n",
        "\nprompt,completion,,\n\n,,,\na b,5\" c,,\n \ninput,text\n,,,\n",
        "My pairs,\nExported,today\n\nprompt,completion\na b,5\" c\ninput,text\n",
        "Text\nprompt;completion\na b;5\" c\ninput;text\n", ",completion,prompt\n0,5\" c,a b\n1,text,input\n",
        "prompt, completion\na b, \"5\"\" c\"\ninput, text\n", "prompt, completion\na b,\"5\"\" c\"\ninput, text\n",
        "prompt,completion\na b,5\" c\nprompt,completion\ninput,text\n"}) {
    EXPECT_EQ(read("table.csv", table), expected) << table;
    EXPECT_EQ(read("table", table), expected) << table;
  }
  EXPECT_EQ(read("one.csv", "text\na;b\ntext\n"), read("one.jsonl", "{\"text\": \"a;b\"}\n{\"text\": \"text\"}"));
}

TEST_F(HostContainers, ATableOfOneColumnIsReadWhateverItsCellsHold) {
  EXPECT_EQ(read("a.csv", "text\nHello, world\nBye\n"),
            read("a.jsonl", "{\"text\": \"Hello, world\"}\n{\"text\": \"Bye\"}"));
  const std::string expected = read("b.jsonl", "{\"input_ids\": [1, 2]}\n{\"input_ids\": [3, 4]}");
  EXPECT_EQ(read("b.csv", ",input_ids\n0,\"[1, 2]\"\n1,\"[3, 4]\"\n"), expected);
  EXPECT_EQ(read("b.tsv", "input_ids\n[1, 2]\n[3, 4]\n"), expected);
}

TEST_F(HostContainers, WhatPandasWritesByDefaultAndRowsThatLookLikeAHeaderAreRefusedWithTheCause) {
  EXPECT_TRUE(
      refuses("a.json", R"({"instruction":{"3":"a","5":"b"},"output":{"3":"c","5":"d"}})", {"orient='records'"}));
  EXPECT_TRUE(refuses("a.jsonl", R"({"text": "a", "input": NaN})", {"NaN", "null"}));
  EXPECT_TRUE(refuses("a.csv", "word,meaning\ncat,animal\nquestion,answer\ndog,pet\n", {"'word' and 'meaning'"}));
  EXPECT_TRUE(refuses("a.csv", "question,A,B,answer\nWhich?,this,that,B\n", {"'B'", "would never see"}));
}

TEST_F(HostContainers, QuotesInATsvFileThatQuotesNothingAreText) {
  EXPECT_EQ(read("a.tsv", "prompt\tcompletion\n\"Hi\" he said\t\"Bye\"\n\"Open\tend\n"),
            read("a.jsonl", R"({"prompt": "\"Hi\" he said", "completion": "\"Bye\""})"
                            "\n"
                            R"({"prompt": "\"Open", "completion": "end"})"));
  EXPECT_TRUE(refuses("a.tsv", "prompt\tcompletion\n\"a\tb\nc\"\td\n", {"a.tsv, row 2", "one row or several"}));
  EXPECT_TRUE(refuses("a.tsv", "prompt\tcompletion\n\"a \"\"b\"\"\"\tc\nd\t\"cut", {"row 3", "never closed"}));
}

TEST_F(HostContainers, ATableThatCouldBeMisreadIsRefusedByItsRow) {
  const std::string start = "Title\nprompt,completion\n\"two\nlines\",b\n\n";
  const Files cases{{"a,b,c\n", "column 3 holds 'c'"},
                    {"Total: 1\n", "it has 1 cell"},
                    {"\"a\"b,c\n", "after its closing quote"},
                    {"a,\"b\nc,d\n", "never closed"},
                    {"caf\xE9,b\n", "CSV UTF-8"},
                    {"a,\"" + std::string(17 << 20, 'b'), "past the limit"}};
  for (const auto& [row, cause] : cases) EXPECT_TRUE(refuses("a.csv", start + row, {"a.csv, row 5: ", cause}, 2));
  EXPECT_TRUE(refuses("a.csv", "text,id,text\na,1,b\n", {"row 1", "columns 1 and 3 are both named 'text'"}));
  EXPECT_TRUE(refuses("a.txt", "en,fr\n\"yes,\nyes\",oui\nno,non\n", {"a.txt, row 2", "fr"}));
  EXPECT_TRUE(refuses("a.csv", "prompt,completion\n", {"a.csv is empty"}));
  for (const Path& entry : cached()) EXPECT_EQ(entry.extension(), kTokensExtension);
}

TEST_F(HostContainers, BadJsonIsNamedByItsLineAndABadRecordByItsNumber) {
  const std::string start = "[\n  {\"text\": \"a\"},\n  ";
  const Files cases{{"{\n    \"text\": b\n  }\n]", "a.json, line 4, column 13 is not valid JSON"},
                    {"{\"text\": \"b}\n]", "line 3, column 15"},
                    {R"({"text": "b"} {"text": "c"}])", "a comma or ] is missing"},
                    {"\"b\"]", "be an object"},
                    {R"({"text": "b"})", "ends early, in or after record 2"},
                    {R"({"text": [7]}])", "a.json, record 2: "},
                    {std::string(99, '[') + std::string(100, ']'), "record 2: it nests deeper"}};
  for (const auto& [rest, cause] : cases) EXPECT_TRUE(refuses("a.json", start + rest, {cause}));
  EXPECT_TRUE(
      refuses("a.json", R"({"system": "s", "data": [{"text": "a"}, {"text": "b"}]})", {"'system'", "jq .data"}));
}

TEST_F(HostContainers, AListOfMessagesIsOneRecord) {
  const auto lines_of = [](const std::string& document) {
    const DataFile file(SharedBytes::adopt(document), "a");
    const auto convert = [&](const Writer& write) { file.convert(DataFile::keep_in_memory, write); };
    return std::string(DataFile::keep_in_memory(convert).text());
  };
  const std::string chat = R"([{"role": "user", "content": "]"}, {"role": "assistant", "content": "\""}])";
  EXPECT_EQ(lines_of(fmt::format("{0}\n{0}\n", chat)), fmt::format("{0}\n{0}\n", chat));
  EXPECT_EQ(lines_of(fmt::format("[{0},\n{0}]", chat)), fmt::format("{0}\n{0}\n", chat));
  EXPECT_EQ(lines_of(fmt::format("{{\n\"turns\": {}}}", chat)), fmt::format("{{ \"turns\": {}}}\n", chat));
}

TEST_F(HostContainers, DamagedCompressionIsRefusedWhereverItLies) {
  std::string lines;
  for (int i = 0; i < 30'000; ++i) lines += fmt::format("{{\"text\": \"{}\"}}\n", i);
  for (const char* filter : kCompressions) {
    const std::string packed = compress(filter, lines);
    for (const std::string& damaged : {packed.substr(0, 12), packed.substr(0, packed.size() - 1), packed + "rest"}) {
      EXPECT_TRUE(refuses("a.z", damaged, {"a.z is cut short or damaged", filter}, 2));
    }
  }
  for (const char* filter : {"gzip", "xz", "bzip2"}) {  // Not every writer gives zstd a checksum.
    std::string packed = compress(filter, lines);
    packed[packed.size() - 6] ^= 1;
    EXPECT_TRUE(refuses("a.z", packed, {"cut short or damaged", filter}));
  }
  EXPECT_TRUE(refuses("a.gz", compress("gzip", compress("xz", lines)), {"compressed twice"}));
  EXPECT_TRUE(refuses("a.tgz", compress("gzip", std::string(257, 'a') + "ustar\0"s), {"a tar archive"}));
}

TEST_F(HostContainers, TokensAreReadFromNumpyFilesAndThroughCompression) {
  const std::vector<int32_t> ids{9, 127, 0};
  const std::string array = npy("'<u2'", "3,", test::pack<uint16_t>(ids));
  const Files files{{"a.npy", array},
                    {"a.bin", npy("'|i1'", "3, 1", test::pack<int8_t>(ids))},
                    {"a", npy("'<i4'", "1, 3", test::pack<int32_t>(ids))},
                    {"a.npy", npy("'<i8'", "3,", test::pack<int64_t>(ids))},
                    {"a.npy.zst", compress("zstd", array)},
                    {"a.bin.gz", compress("gzip", test::pack<uint16_t>(ids))}};
  for (const auto& [name, contents] : files) EXPECT_EQ(read(name, contents, 2), "9 127 0 ") << name;
  EXPECT_EQ(read("a.txt.xz", compress("xz", "a\r\nb"), 3), "97 10 98 ");

  const std::string eight(8, '\1');
  const Files cases{{npy("'<f4'", "2,", eight), "floats"},
                    {npy("'>u2'", "4,", eight), "big-endian"},
                    {npy("'|O'", "1,", eight), "pickled"},
                    {npy("[('a', '<i8')]", "1,", eight), "structured"},
                    {npy("'<u2'", "2, 2", eight), "reshape(-1)"},
                    {npy("'<u2'", "5,", eight), "promises 5 tokens"},
                    {npy("'<i2'", "2,", test::pack<int16_t>({1, -100})), "negative token -100 at position 1"},
                    {array.substr(0, 40), "ends within its header"}};
  for (const auto& [contents, cause] : cases) EXPECT_TRUE(refuses("a.npy", contents, {"a.npy", cause}));
}

TEST_F(HostContainers, AGivenFormatDecidesUnlessTheFileHasASignature) {
  EXPECT_EQ(read("notes", "| Input | Output |\n").substr(0, 7), "124 32 ");
  options.format = Format::kText;
  EXPECT_EQ(read("a.csv", "a,b"), "97 44 98 ");
  EXPECT_TRUE(refuses("a", "PAR1\x15\0PAR1"s, {"parquet", "Leave out --format"}));
  options.format = Format::kCsv;
  EXPECT_EQ(read("a.txt", "text\nab\n"), "-98 98 0 \n");
  options.format = Format::kUInt32;
  EXPECT_EQ(read("a.txt", test::pack<uint32_t>({128000, 1})), "128000 1 ");
  options.format = Format::kInt64;
  EXPECT_EQ(read("a.txt", test::pack<int64_t>({128000, 1})), "128000 1 ");
}

/// A test's executable has no modules beside it, like a build without them.
TEST_F(HostContainers, WithoutArrowOneLineSaysHowToAddIt) {
  EXPECT_TRUE(refuses("a.parquet", "PAR1\x15\0PAR1"s, {"a.parquet is Parquet", "scripts/add-arrow"}, 2));
}

}  // namespace
}  // namespace fsdp::data
