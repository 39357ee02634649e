#include "io/file.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>

#include "tests/support/expect.h"

namespace fsdp::test {
namespace {

using Mode = File::Mode;

class Files : public testing::Test {
 protected:
  int64_t entries() const { return std::distance(std::filesystem::directory_iterator(folder_.path()), {}); }

  ScratchFolder folder_;
  Path path_ = folder_ / "file";
};

TEST_F(Files, ReadAndWriteAtOffsets) {
  write_file(path_, "some older contents");
  write_file(path_, "abcdef");
  const File file(path_, Mode::kUpdate);
  file.write(2, std::as_bytes(std::span("XY", 2)));
  file.append("gh");
  std::string part(5, ' ');
  file.read(3, std::as_writable_bytes(std::span(part)));
  EXPECT_EQ(part, "Yefgh");
  EXPECT_TRUE(fails_with([&] { file.read(4, std::as_writable_bytes(std::span(part))); }, {"ends early, at byte 8"}));
}

TEST_F(Files, ErrorsNameThePathAndTheReason) {
  const std::string name = path_;
  EXPECT_TRUE(fails_with([&] { return File(path_, Mode::kRead); }, {"cannot read", name, "Check the path"}));
  EXPECT_TRUE(fails_with([&] { return File(path_, Mode::kUpdate); }, {"cannot write", name}));
  EXPECT_TRUE(fails_with([&] { return File(folder_.path(), Mode::kRead); }, {"a folder"}));
  ASSERT_EQ(mkfifo(path_.c_str(), 0600), 0);
  EXPECT_TRUE(fails_with([&] { return File(path_, Mode::kRead); }, {name, "a pipe"}));
  EXPECT_TRUE(fails_with([&] { return File(path_, Mode::kCreateNew); }, {name, "exists"}));
  EXPECT_TRUE(fails_with([&] { make_folder(path_ / "below"); }, {"cannot make the folder", name}));
}

TEST_F(Files, ANewFileIsPrivateAndATemporaryOneHasNoName) {
  const File secret(path_, Mode::kCreateNew);
  EXPECT_EQ(std::filesystem::status(path_).permissions(), std::filesystem::perms{0600});
  const File temporary = File::temporary();
  temporary.append("text");
  EXPECT_EQ(temporary.map().text(), "text");
  EXPECT_FALSE(std::filesystem::exists(temporary.path()));
}

TEST_F(Files, AMappingOutlivesItsFileAndWritesThrough) {
  EXPECT_TRUE(File(path_, Mode::kCreate).map().bytes().empty());
  File(path_, Mode::kUpdate).reserve(3);
  const Mapping mapping = File(path_, Mode::kUpdate).map();
  mapping.bytes()[1] = std::byte{'x'};
  EXPECT_EQ(file_contents(path_), std::string("\0x\0", 3));
}

TEST_F(Files, ALockLastsUntilItsFileIsClosed) {
  const File second(path_, Mode::kCreate);
  {
    const File first(path_, Mode::kUpdate);
    EXPECT_TRUE(first.try_lock());
    EXPECT_FALSE(second.try_lock());
  }
  EXPECT_TRUE(second.try_lock());
}

TEST_F(Files, AnAppendThatFailsHalfwayLeavesNothing) {
  const File file(path_, Mode::kCreate);
  file.append("first\n");
  rlimit original{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &original), 0);
  const rlimit tight{8, original.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  const testing::AssertionResult refused = fails_with([&] { file.append("second\n"); }, {"cannot write"});
  setrlimit(RLIMIT_FSIZE, &original);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(refused);
  EXPECT_EQ(file_contents(path_), "first\n");
}

TEST_F(Files, CommitCreatesOrReplacesAFile) {
  for (const char* text : {"one", "two"}) {
    commit(folder_.write("draft", text), path_);
    EXPECT_EQ(file_contents(path_), text);
    EXPECT_EQ(entries(), 1);
  }
}

TEST_F(Files, CommitReplacesAFolderWhole) {
  for (const char* name : {"one", "two"}) commit(folder_.write(Path("draft") / name, name).parent_path(), path_);
  EXPECT_EQ(file_contents(path_ / "two"), "two");
  EXPECT_FALSE(std::filesystem::exists(path_ / "one"));
  EXPECT_EQ(entries(), 1);
}

TEST_F(Files, CommitOfSomethingMissingLeavesTheTargetAlone) {
  const Path kept = folder_.write("out/kept", "precious");
  EXPECT_TRUE(fails_with([&] { commit(folder_ / "missing", folder_ / "out"); }, {"missing"}));
  EXPECT_EQ(file_contents(kept), "precious");
}

TEST_F(Files, CommitNeverPutsAFileInThePlaceOfAFolderOrTheReverse) {
  const Path kept = folder_.write("out/kept", "precious");
  write_file(path_, "a file");
  EXPECT_TRUE(fails_with([&] { commit(path_, folder_ / "out"); }, {"out", "is a folder"}));
  EXPECT_TRUE(fails_with([&] { commit(folder_ / "out", path_); }, {"is not a folder"}));
  EXPECT_EQ(file_contents(kept), "precious");
  EXPECT_EQ(file_contents(path_), "a file");
}

}  // namespace
}  // namespace fsdp::test
