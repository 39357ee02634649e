#include <fcntl.h>
#include <fmt/core.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "data/text_encoding.h"
#include "tests/data/data_files.h"
#include "tests/data/image_files.h"
#include "tests/data/small_tokenizer.h"

namespace fsdp::data {
namespace {

class HostTokenCache : public test::DataFiles {
 protected:
  /// Each letter's file has an entry of about 4 kB.
  static std::string table_of(char letter) { return fmt::format("text\n{}\n", std::string(1000, letter)); }

  static void set_last_use(const Path& entry, time_t time) {
    const std::array<timespec, 2> times{{{.tv_sec = time}, {.tv_nsec = UTIME_OMIT}}};
    EXPECT_EQ(utimensat(AT_FDCWD, entry.c_str(), times.data(), 0), 0);
  }

  /// Returns the entry that reading the file adds.
  Path add_entry(char letter, time_t used_at) const {
    make_folder(options.cache.folder);
    const std::vector<Path> before = cached();
    read("a.csv", table_of(letter));
    std::vector<Path> added = cached();
    std::erase_if(added, [&](const Path& each) { return std::ranges::count(before, each) > 0; });
    set_last_use(added.at(0), used_at);
    return added.at(0);
  }
};

TEST_F(HostTokenCache, ASecondRunWritesNothing) {
  const std::string packed = test::gzip(table_of('a'));
  const std::string first = read("a.csv.gz", packed, 2);
  ASSERT_EQ(cached().size(), 1);
  // Unpacking or converting the file would make a file in the folder.
  const auto long_ago = std::filesystem::last_write_time(options.cache.folder) - std::chrono::hours(1);
  std::filesystem::last_write_time(options.cache.folder, long_ago);
  EXPECT_EQ(read("b.csv.gz", packed, 3), first);
  EXPECT_EQ(std::filesystem::last_write_time(options.cache.folder), long_ago);
}

TEST_F(HostTokenCache, TheLeastRecentlyUsedEntryIsEvictedUnlessAJobHasIt) {
  const Path a = add_entry('a', 100), b = add_entry('b', 200), c = add_entry('c', 300), d = add_entry('d', 400);
  const Path strangers = folder.write("cache/notes.txt", std::string(99'000, 'a'));
  read("a.csv", table_of('a'));
  std::optional<SharedBytes> of_another_job = open_entry(b);
  set_last_use(b, 0);
  options.cache.limit_bytes = 18'000;
  const Path e = add_entry('e', 500);
  EXPECT_FALSE(present(c));
  for (const Path& kept : {a, b, d, e, strangers}) EXPECT_TRUE(present(kept)) << kept;

  of_another_job.reset();
  options.cache.limit_bytes = 0;
  EXPECT_EQ(read("a.csv", table_of('f'), 3), read("a.csv", table_of('f')));
  EXPECT_EQ(cached().size(), 2);  // The stranger's file stays, and the entry that was in use.
  EXPECT_TRUE(logged("past its limit of 0 B"));
}

TEST_F(HostTokenCache, HostsWithCachesOfTheirOwnEachGetAnEntry) {
  const Tokenizer tokenizer(test::small_tokenizer(), "file");
  std::string text;
  for (int i = 0; i < 150; ++i) text += fmt::format("abc's {}.\n", i);
  const DataFile file(SharedBytes::adopt(test::gzip(text)), "text.txt.gz");
  for (const int ranks : {1, 3}) {  // Then the first has it already, and the others share a folder.
    test::run_ranks(ranks, [&](const test::Rank& rank) {
      TokenCache cache(rank.communicator.host(),
                       {.folder = folder / (rank.index() == 0 ? "first" : "cache"), .piece_bytes = 50});
      const TokenStream stream(cache.encode(file, TextEncoding(tokenizer)), 2, "text");
      std::vector<int32_t> tokens(stream.size());
      stream.read(0, tokens, kMaxVocabulary);
      EXPECT_EQ(tokens, tokenizer.encode(text));
    });
  }
  EXPECT_EQ(cached().size(), 1);
}

TEST_F(HostTokenCache, EachRankConvertsForItselfIfTheCacheCannotBeWritten) {
  const std::string expected = read("a.csv", table_of('a'));
  options.cache.folder = folder.write("a file", "");
  EXPECT_EQ(read("a.csv.gz", test::gzip(table_of('a')), 3), expected);
  EXPECT_TRUE(logged("for this job only"));
}

TEST_F(HostTokenCache, ManyShardsTakeOneLineOfTheLog) {
  std::vector<std::string> shards;
  std::string whole;
  for (int i = 0; i < 30; ++i) {
    const std::string line = fmt::format("{{\"text\": \"shard number {}\"}}\n", i);
    shards.push_back(folder.write(fmt::format("{}.jsonl", i), line));
    whole += line;
  }
  const std::string ids = read_all(shards, 2);
  EXPECT_TRUE(logged("29.jsonl, as JSON Lines: 30 texts")) << log.str();
  EXPECT_FALSE(logged("/7.jsonl"));
  EXPECT_EQ(ids, read("whole.jsonl", whole));
}

TEST_F(HostTokenCache, MoreFilesThanDescriptorsAreReadInPlaceAndWatched) {
  const Path path = folder.write("a.bin", "ab");
  rlimit before{};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit few{128, before.rlim_max};
  setrlimit(RLIMIT_NOFILE, &few);
  std::vector<SharedBytes> files(300, SharedBytes::adopt(std::string()));
  EXPECT_NO_THROW(std::ranges::generate(files, [&] { return SharedBytes::open(path, 0); }));
  setrlimit(RLIMIT_NOFILE, &before);
  files.back().require_unchanged();
  write_file(path, "abcd");
  EXPECT_TRUE(test::fails_with([&] { files.back().require_unchanged(); }, {"a.bin", "was written to"}));
}

}  // namespace
}  // namespace fsdp::data
