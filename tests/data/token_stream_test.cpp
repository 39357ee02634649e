#include "data/token_stream.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "data/sample_order.h"
#include "tests/data/token_files.h"
#include "tests/support/expect.h"

namespace fsdp::data {
namespace {

using Tokens = std::vector<int32_t>;

class HostTokenStream : public testing::Test {
 protected:
  Tokens read(const Path& name, std::string_view contents, int64_t vocabulary = 1 << 20) const {
    const TokenStream stream = TokenStream::parse(SharedBytes::open(folder_.write(name, contents)), name);
    Tokens tokens(stream.size());
    stream.check(0, stream.size(), vocabulary);
    stream.read(0, tokens, vocabulary);
    return tokens;
  }

  testing::AssertionResult refuses(const Path& name, const std::string& contents, std::string_view cause) const {
    return test::fails_with([&] { read(name, contents, 100); }, {name.native(), cause});
  }

 private:
  test::ScratchFolder folder_;
};

TEST_F(HostTokenStream, ReadsEachKindOfTokenFile) {
  const Tokens tokens{0, 65535, 7};
  EXPECT_EQ(read("bare.bin", test::pack<uint16_t>(tokens)), tokens);
  EXPECT_EQ(read("narrow.bin", test::llmc_header(20240520, 1, 3) + test::pack<uint16_t>(tokens)), tokens);
  EXPECT_EQ(read("wide.bin", test::llmc_header(20240801, 7, 2) + test::pack<int32_t>({128000, 1})),
            (Tokens{128000, 1}));
}

TEST_F(HostTokenStream, BadFilesAreNamedWithTheirCause) {
  const std::string two = test::pack<uint16_t>({1, 2});
  EXPECT_TRUE(refuses("empty.bin", test::llmc_header(20240520, 1, 0), "is empty"));
  EXPECT_TRUE(refuses("odd.bin", "abc", "odd number"));
  EXPECT_TRUE(refuses("cut.bin", test::llmc_header(20240520, 1, 3) + two, "3 tokens in its header"));
  EXPECT_TRUE(refuses("cut header.bin", test::llmc_header(20240520, 1, 3).substr(0, 20), "3 tokens in its header"));
  EXPECT_TRUE(refuses("newer.bin", test::llmc_header(20240520, 2, 2) + two, "version 2"));
  EXPECT_TRUE(refuses("int32.bin", test::pack<int32_t>(Tokens(50, 7)), "int32 or int64"));
  EXPECT_TRUE(refuses("int64.bin", test::pack<int64_t>(Tokens(50, 7)), "int32 or int64"));
  for (const Tokens& wide : {Tokens{128000, 1, 4705}, Tokens{9, 70000, -100, 151000, 11}}) {
    EXPECT_TRUE(refuses("wide.bin", test::pack<int32_t>(wide), "probably --format uint32"));
    EXPECT_TRUE(refuses("wider.bin", test::pack<int64_t>(wide), "probably --format int64"));
  }
  EXPECT_TRUE(refuses("packed.bin", "\x1F\x8B\x08.", "gzip"));
  EXPECT_TRUE(refuses("large.bin", test::pack<uint16_t>({1, 99, 100}), "token 100 at position 2"));
  EXPECT_TRUE(refuses("negative.bin", test::llmc_header(20240801, 7, 1) + test::pack<int32_t>({-1}), "4294967295"));
}

TEST_F(HostTokenStream, ASmallVocabularyIsNotTakenForWideTokens) {
  for (const int32_t vocabulary : {2, 4, 16, 65}) {
    Tokens tokens(5000);
    std::minstd_rand generator(vocabulary);
    for (int32_t& token : tokens) token = static_cast<int32_t>(generator() % vocabulary);
    EXPECT_EQ(read("letters.bin", test::pack<uint16_t>(tokens)), tokens);
  }
}

TEST(HostDataFile, OneThatIsWrittenToKeepsItsTokensOrIsNoLongerRead) {
  const test::ScratchFolder folder;
  const Path path = folder.write("text.txt", std::string(9000, 'a'));
  std::filesystem::last_write_time(path, std::filesystem::last_write_time(path) - std::chrono::hours(1));
  const TokenStream copied(SharedBytes::open(path), 1, "copied");
  const TokenStream mapped(SharedBytes::open(path, /*most_to_copy=*/0).slice(1), 1, "mapped");
  Tokens last(1);
  mapped.read(8998, last, 256);
  for (const size_t size : {9000, 1}) {
    write_file(path, std::string(size, 'b'));
    copied.read(8999, last, 256);
    EXPECT_EQ(last, Tokens{'a'});
    EXPECT_TRUE(test::fails_with([&] { mapped.read(8998, last, 256); }, {"text.txt", "was written to"}));
  }

  const TokenStream replaced(SharedBytes::open(path, 0), 1, "replaced");
  std::filesystem::rename(folder.write("new.txt", "c"), path);
  replaced.read(0, last, 256);
  EXPECT_EQ(last, Tokens{'b'});
}

std::vector<int64_t> epoch(const SampleOrder& order, int64_t samples, int64_t number) {
  std::vector<int64_t> taken(samples);
  for (int64_t i = 0; i < samples; ++i) taken[i] = order[number * samples + i];
  return taken;
}

TEST(HostSampleOrder, EveryEpochHasEachSampleOnce) {
  for (const int64_t samples : {1, 2, 3, 4, 5, 16, 17, 255, 256, 1000, 4097}) {
    std::vector<int64_t> all(samples);
    std::iota(all.begin(), all.end(), 0);
    EXPECT_EQ(epoch({samples, std::nullopt}, samples, 2), all);
    for (const int64_t number : {0, 1, 1'000'000}) {
      std::vector<int64_t> shuffled = epoch({samples, 9}, samples, number);
      std::ranges::sort(shuffled);
      EXPECT_EQ(shuffled, all);
    }
  }
}

TEST(HostSampleOrder, ShufflesEvenlyAndDifferentlyForEachEpochAndKey) {
  constexpr int kSamples = 10;
  constexpr int kEpochs = 5000;
  const SampleOrder order(kSamples, 1);
  EXPECT_NE(epoch(order, kSamples, 0), epoch({kSamples, 2}, kSamples, 0));
  std::vector<int> counts(kSamples * kSamples);
  for (int64_t position = 0; position < kSamples * kEpochs; ++position)
    ++counts[position % kSamples * kSamples + order[position]];
  for (const int count : counts) EXPECT_NEAR(count, 500, 100);  // 4.7 standard deviations.
}

}  // namespace
}  // namespace fsdp::data
