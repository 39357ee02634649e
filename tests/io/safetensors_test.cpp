#include "io/safetensors.h"

#include <fmt/core.h>

#include <random>

#include "fsdp/core/error.h"
#include "tests/support/expect.h"

namespace fsdp::test {
namespace {

using Floats = std::vector<float>;

/// A file made by hand, from the format's description.
std::string file_of(const std::string& header, const std::string& data) {
  std::string bytes;
  for (int byte = 0; byte < 8; ++byte) bytes += static_cast<char>(header.size() >> (8 * byte));
  return bytes + header + data;
}

std::string entry(const char* name, const char* dtype, const char* shape, const char* offsets) {
  return fmt::format(R"("{}":{{"data_offsets":{},"dtype":"{}","shape":{}}})", name, offsets, dtype, shape);
}

class Safetensors : public testing::Test {
 protected:
  SafetensorsReader open(const std::string& bytes) const { return SafetensorsReader(folder_.write(path_, bytes)); }

  testing::AssertionResult refused(const std::string& bytes, std::string_view reason) const {
    return fails_with([&] { open(bytes); }, {"model.safetensors", reason, "Fetch or export it again"});
  }
  testing::AssertionResult refused(const std::string& entries, size_t data_bytes, std::string_view reason) const {
    return refused(file_of("{" + entries + "}", std::string(data_bytes, 'x')), reason);
  }

  ScratchFolder folder_;
  Path path_ = folder_ / "model.safetensors";
  Floats values_{1, 2, 3, 4, 5, 6};
  Tensor six_ = Tensor::borrow(values_);
};

TEST_F(Safetensors, PiecesWrittenInAnyOrderReadBackByRange) {
  std::vector<int64_t> step{-7};
  SafetensorsWriter writer(
      path_, {{"w", DType::kFloat32, {2, 3}}, {"step", DType::kInt64, {}}, {"none", DType::kFloat16, {0, 4}}},
      {{"format", "pt"}});
  writer.append("w", six_.slice(0, 1));
  writer.append("step", Tensor::borrow(step));
  writer.append("w", six_.slice(1, 5));
  EXPECT_FALSE(std::filesystem::exists(path_));
  writer.commit();

  const SafetensorsReader reader(path_);
  EXPECT_EQ(reader.metadata(), (Metadata{{"format", "pt"}}));
  EXPECT_EQ(reader.tensors().at("w").shape, (Shape{2, 3}));
  EXPECT_EQ(reader.tensors().at("none").shape, (Shape{0, 4}));
  Floats part(3);
  std::vector<int64_t> stored_step(1);
  reader.read("w", 2, Tensor::borrow(part));
  reader.read("step", 0, Tensor::borrow(stored_step));
  EXPECT_EQ(part, (Floats{3, 4, 5}));
  EXPECT_EQ(stored_step, step);

  EXPECT_TRUE(fails_with([&] { reader.read("v", 0, six_); }, {"has no tensor 'v'"}));
  EXPECT_TRUE(fails_with([&] { reader.read("w", 1, six_); }, {"'w'", "[2, 3]"}));
  EXPECT_TRUE(fails_with([&] { reader.read("w", 0, Tensor::borrow(step)); }, {"int64", "fp32"}));
}

TEST_F(Safetensors, TheWriterPadsItsHeaderAndPutsWiderTypesFirst) {
  SafetensorsWriter writer(path_, {{"a", DType::kUInt8, {3}}, {"b", DType::kBFloat16, {}}}, {});
  writer.append("a", Tensor::borrow("aaa", 3, DType::kUInt8));
  writer.append("b", Tensor::borrow("bb", 1, DType::kBFloat16));
  writer.commit();
  std::string header = "{" + entry("a", "U8", "[3]", "[2,5]") + "," + entry("b", "BF16", "[]", "[0,2]") + "}";
  header.append(-header.size() % 8, ' ');
  EXPECT_EQ(file_contents(path_), file_of(header, "bbaaa"));
}

TEST_F(Safetensors, TheReaderNeedsNeitherPaddingNorAlignment) {
  const std::string data = "x" + std::string(reinterpret_cast<const char*>(values_.data()), 24);
  const auto reader =
      open(file_of("{" + entry("a", "BOOL", "[]", "[0,1]") + "," + entry("b", "F32", "[6]", "[1,25]") + "}", data));
  Floats read(6);
  reader.read("b", 0, Tensor::borrow(read));
  EXPECT_EQ(read, values_);
  EXPECT_TRUE(open(file_of("{}", "")).tensors().empty());
}

TEST_F(Safetensors, AnUnfinishedWriteLeavesTheOldFileAndNothingElse) {
  write_file(path_, "old");
  {
    SafetensorsWriter writer(path_, {{"w", DType::kFloat32, {7}}}, {});
    writer.append("w", six_);
    EXPECT_TRUE(fails_with([&] { writer.append("w", six_); }, {"from 6 on"}));
    EXPECT_TRUE(fails_with([&] { writer.append("v", six_); }, {"no tensor 'v'"}));
    EXPECT_TRUE(fails_with([&] { writer.commit(); }, {"'w' has 6 of its 7"}));
  }
  EXPECT_TRUE(fails_with([&] { return SafetensorsWriter(path_, {{"w"}, {"w"}}, {}); }, {"'w' is taken"}));
  EXPECT_TRUE(fails_with([&] { return SafetensorsWriter(path_, {{"__metadata__"}}, {}); }, {"is taken"}));
  EXPECT_EQ(file_contents(path_), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder_.path()), {}), 1);
}

TEST_F(Safetensors, ADamagedHeaderIsRefused) {
  EXPECT_TRUE(refused("", "only 0 bytes"));
  EXPECT_TRUE(refused("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"));
  EXPECT_TRUE(refused(std::string(16, '\xff'), "past the limit"));
  EXPECT_TRUE(refused(file_of("{}", "").substr(0, 9), "ends inside its header"));
  EXPECT_TRUE(refused(file_of("{", ""), "not valid JSON"));
  EXPECT_TRUE(refused(file_of("[]", ""), "an object is needed"));
  EXPECT_TRUE(refused(R"("__metadata__":{"step":1})", 0, "not a map of strings"));
}

TEST_F(Safetensors, ADamagedEntryIsRefused) {
  EXPECT_TRUE(refused(R"("w":3)", 0, "'w' has no dtype"));
  EXPECT_TRUE(refused(entry("w", "F8_E4M3", "[1]", "[0,1]"), 1, "unsupported dtype 'F8_E4M3'"));
  for (const char* shape : {"null", "[-1]", "[1.5]", "[18446744073709551615]"}) {
    EXPECT_TRUE(refused(entry("w", "U8", shape, "[0,1]"), 1, "no valid shape"));
  }
  EXPECT_TRUE(refused(entry("w", "U8", "[4294967296,4294967296]", "[0,0]"), 0, "more than 2^56"));
  EXPECT_TRUE(refused(entry("w", "U8", "[1,1,1,1,1,1,1,1,1]", "[0,1]"), 1, "at most 8 dimensions"));
  for (const char* offsets : {"[0,4]", "[8,0]", "[0]", "[0,8,8]"}) {
    EXPECT_TRUE(refused(entry("w", "F32", "[2]", offsets), 8, "do not match its shape [2]"));
  }
}

TEST_F(Safetensors, TensorsMustTileTheDataExactly) {
  const std::string first = entry("a", "U8", "[4]", "[0,4]");
  EXPECT_TRUE(refused(first, 3, "truncated"));
  EXPECT_TRUE(refused(first, 6, "2 bytes follow"));
  EXPECT_TRUE(refused(first + "," + first, 4, "'a' twice"));
  EXPECT_TRUE(refused(first + "," + entry("b", "U8", "[4]", "[3,7]"), 7, "'b' overlaps"));
  EXPECT_TRUE(refused(first + "," + entry("b", "U8", "[4]", "[5,9]"), 9, "hole"));
}

TEST_F(Safetensors, AFileWithAnyByteChangedIsRefusedOrStillConsistent) {
  const std::string sound = file_of(
      "{" + entry("a", "F32", "[2,3]", "[0,24]") + "," + entry("b", "U8", "[]", "[24,25]") + "}", std::string(25, 'x'));
  std::mt19937_64 generator(1);
  for (size_t trial = 0; trial < 3 * sound.size(); ++trial) {
    std::string changed = sound;
    changed[trial / 3] = static_cast<char>(trial % 3 == 0 ? '0' + generator() % 10 : generator());
    try {
      const SafetensorsReader reader = open(changed);
      int64_t bytes = 0;
      for (const auto& [name, tensor] : reader.tensors()) bytes += tensor.bytes();
      EXPECT_EQ(bytes, 25);
    } catch (const Error& error) {
      EXPECT_NE(std::string_view(error.what()).find("not a sound safetensors file"), std::string_view::npos);
    }
  }
}

}  // namespace
}  // namespace fsdp::test
