#include "data/data_paths.h"

#include "data/images/image_data.h"
#include "tests/data/data_files.h"
#include "tests/data/image_files.h"

namespace fsdp::data {
namespace {

class HostDataPaths : public test::DataFiles {
 protected:
  void make(std::initializer_list<const char*> names, std::string_view contents = "") const {
    for (const char* name : names) folder.write(name, contents);
  }

  /// Returns the files, relative to the scratch folder and with a space after each.
  std::string find(std::vector<Path> paths) const {
    for (Path& path : paths) path = folder / path;
    std::string found;
    for (const Path file : find_data_files(paths, log.logger(0))) {
      found += file.lexically_relative(folder.path()).string() + ' ';
    }
    return found;
  }

  testing::AssertionResult refused(const std::vector<Path>& paths, const std::vector<std::string_view>& parts) const {
    return test::fails_with([&] { find(paths); }, parts);
  }
};

TEST_F(HostDataPaths, FoldersAndGlobsGiveTheirFilesInTheOrderOfTheirBytes) {
  make({"d/b.jsonl", "d/B2.csv", "d/a/10.jsonl", "d/a/2.jsonl.gz", "d/a/x/é.jsonl", "odd [1]/z.txt"});
  std::filesystem::create_directory_symlink("..", folder / "d/a/loop");
  EXPECT_EQ(find({"d"}), "d/B2.csv d/a/10.jsonl d/a/2.jsonl.gz d/a/x/é.jsonl d/b.jsonl ");
  EXPECT_EQ(find({"d/b*", "d/?/[0-9]*"}), "d/b.jsonl d/a/10.jsonl d/a/2.jsonl.gz ");
  EXPECT_EQ(find({"d/**/*.jsonl"}), "d/a/10.jsonl d/a/x/é.jsonl d/b.jsonl ");
  EXPECT_EQ(find({"odd [1]/*"}), "odd [1]/z.txt ");
}

TEST_F(HostDataPaths, WhatRepositoriesAndRunsLeaveBesideTheDataIsLeftOutAndLogged) {
  make({"d/data-0.arrow", "d/README.md", "d/LICENSE", "d/dataset_info.json", "d/state.json", "d/.gitattributes",
        "d/.git/config", "d/cache-1f.arrow", "d/prepare.py", "d/run/fsdp-run.json", "d/run/metrics.jsonl"});
  EXPECT_EQ(find({"d"}), "d/data-0.arrow ");
  EXPECT_TRUE(logged("and 6 more, which are not data")) << log.str();
  EXPECT_EQ(find({"d/*"}), "d/data-0.arrow ");
  EXPECT_EQ(find({"d/README.md"}), "d/README.md ");
  make({"texts/README.md", "texts/a.md", "texts/a.py", "texts/blood-test.txt"});
  EXPECT_EQ(find({"texts"}), "texts/a.md texts/a.py texts/blood-test.txt ");
  EXPECT_TRUE(refused({"d/run"}, {"folder of a run"}));
}

TEST_F(HostDataPaths, SeveralSplitsAreRefusedWithTheGlobsThatWork) {
  make({"a/data/train-0.parquet", "a/data/train-1.parquet", "a/data/test-0.parquet", "b/train/0.arrow",
        "b/test/0.arrow", "b/validation/0.arrow", "c/en/web_train_1.bin", "c/fr/web_train_1.bin", "c/en/web_val_0.bin",
        "d/all.jsonl", "d/test.jsonl", "test/a.jsonl", "test/b.jsonl"});
  EXPECT_TRUE(refused({"a"}, {"/a/data/train*' to train", "/a/data/test*' to validate"}));
  EXPECT_TRUE(refused({"a/data/*.parquet"}, {"several splits"}));
  EXPECT_EQ(find({"a/data/train*"}), "a/data/train-0.parquet a/data/train-1.parquet ");
  EXPECT_TRUE(refused({"b"}, {"/b/train' to train", "/b/validation' to validate"}));
  EXPECT_TRUE(refused({"c"}, {"/c/*/*_train*' to train"}));
  EXPECT_EQ(find({"c/*/*_train*"}), "c/en/web_train_1.bin c/fr/web_train_1.bin ");
  EXPECT_TRUE(refused({"d"}, {"test.jsonl, which is named as a validation or test split", "all.jsonl"}));
  EXPECT_EQ(find({"d/all.jsonl", "d/test.jsonl", "test"}), "d/all.jsonl d/test.jsonl test/a.jsonl test/b.jsonl ");
  EXPECT_TRUE(logged("the data holds")) << log.str();
  make({"e/trainset.csv", "e/testset.csv", "f/train-00000-of-00003.csv", "f/train-00002-of-00003.csv"});
  EXPECT_TRUE(refused({"e"}, {"/e/trainset*' to train"}));
  find({"f"});
  EXPECT_TRUE(logged("has only 2 of the 3 shards")) << log.str();

  const std::vector<Path> whole{folder / "test"}, part{folder / "test/b.jsonl"};
  EXPECT_TRUE(test::fails_with([&] { require_apart(whole, part); }, {"b.jsonl, which --val-data names too"}));
  require_apart(whole, whole);
}

TEST_F(HostDataPaths, NoFileAndTheSameFileTwiceAreRefused) {
  make({"d/a.jsonl", "notes/README.md", "copies/a.jsonl", "copies/a.parquet"});
  make_folder(folder / "empty");
  EXPECT_TRUE(refused({"d/*.csv"}, {"no file matches", "*.csv"}));
  EXPECT_TRUE(refused({"empty"}, {"has no data files"}));
  EXPECT_TRUE(refused({"notes"}, {"has no data files", "README.md"}));
  EXPECT_TRUE(refused({"d", "notes/../d/a.jsonl"}, {"a.jsonl is given twice"}));
  EXPECT_TRUE(refused({"copies"}, {"same data twice", "/copies/*.parquet'"}));
}

TEST_F(HostDataPaths, ImagesUnderTrainAndValAreTwoPartsAndNeverTwoClasses) {
  make({"a/Train/cat/1.png", "a/Train/dog/1.png", "a/Train/dog/2.png", "a/valid/dog/1.png", "a/test/1.png",
        "flat/train/1.png", "flat/val/1.png", "vehicles/train/1.png", "vehicles/bus/1.png", "unlabelled/test/1.png",
        "unlabelled/train/cat/1.png"},
       test::png({1, 1, 1, "a"}));
  test::run_ranks(2, [&](const test::Rank& rank) {
    Communicator& ranks = rank.communicator.host();
    const ImageSet training = open_training_images(folder / "a", ranks, {});
    EXPECT_EQ(training.classes, (std::vector<std::string>{"cat", "dog"}));
    EXPECT_EQ(training.identity(), open_training_images(folder / "a/Train", ranks, {}).identity());
    EXPECT_EQ(open_evaluation_images(folder / "a", ranks, {}).name, folder / "a/valid");
    EXPECT_EQ(open_training_images(folder / "vehicles", ranks, {}).classes.back(), "train");
    EXPECT_FALSE(open_test_images(folder / "vehicles", ranks, {}));
    EXPECT_TRUE(test::fails_with([&] { open_training_images(folder / "flat", ranks, {}); }, {"not classes"}));
    EXPECT_TRUE(test::fails_with([&] { open_test_images(folder / "unlabelled", ranks, {}); }, {"/train alone"}));
  });
}

}  // namespace
}  // namespace fsdp::data
