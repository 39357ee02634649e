// Images from their files to a model's input.
#include <set>

#include "data/images/class_folders.h"
#include "data/images/idx_file.h"
#include "data/images/idx_folder.h"
#include "data/images/image_file.h"
#include "data/images/image_loader.h"
#include "tests/data/image_files.h"
#include "tests/support/expect.h"

namespace fsdp::data {
namespace {

using models::ImageInput;
using test::fails_with;
using test::gzip;
using test::idx;
using test::plain;
using test::png;
using Names = std::vector<std::string>;

class HostImages : public testing::Test {
 protected:
  const test::ScratchFolder& folder() const { return folder_; }
  Image decode(const std::string& contents) const { return ImageFile(folder_.write("photo.jpg", contents)).decode(); }
  IdxFile open_idx(const std::string& contents) const { return IdxFile::open(folder_.write("array", contents)); }

 private:
  test::ScratchFolder folder_;
};

Image image_of(const test::Pixels& pixels) {
  return {{pixels.height, pixels.width, pixels.channels}, SharedBytes::adopt(pixels.bytes)};
}

/// Leaves the bytes' values as they are.
ImageInput raw_input(int64_t channels, int64_t height, int64_t width) {
  return {channels, height, width, 1, true, std::vector(channels, 0.0), std::vector(channels, 1 / 255.0)};
}

std::vector<float> view(const test::Pixels& pixels, const ImageInput& input, const Variation& variation = {}) {
  std::vector<float> values(input.height * input.width * input.channels);
  preprocess(image_of(pixels), input, variation, values);
  return values;
}

std::vector<int32_t> labels_of(const ImageSet& set) {
  std::vector<int32_t> labels;
  labels.reserve(set.entries.size());
  for (const ImageSet::Entry& entry : set.entries) labels.push_back(entry.label);
  return labels;
}

TEST_F(HostImages, EveryKindOfPngGivesItsGreyOrItsColourWhateverItsName) {
  const std::string grey = plain(2, 3, {70}).bytes;
  const std::string colour = plain(2, 3, {10, 20, 30}).bytes;
  EXPECT_EQ(decode(png(plain(2, 3, {70}))).pixels.text(), grey);
  EXPECT_EQ(decode(png(plain(2, 3, {70, 5}))).pixels.text(), grey);
  EXPECT_EQ(decode(png(plain(2, 3, {70, 99}), 0, 16)).pixels.text(), grey);
  EXPECT_EQ(decode(png(plain(2, 3, {10, 20, 30}))).pixels.text(), colour);
  EXPECT_EQ(decode(png(plain(2, 3, {10, 20, 30, 0}))).pixels.text(), colour);
  EXPECT_EQ(decode(png(plain(2, 3, {10, 1, 20, 2, 30, 3}), 2, 16)).pixels.text(), colour);
  const Image indexed = decode(png(plain(2, 3, {1}), 3, 8, "abc\x0a\x14\x1e"));
  EXPECT_EQ(indexed.pixels.text(), colour);
  EXPECT_EQ(indexed.shape.height, 2);
  EXPECT_EQ(indexed.shape.width, 3);
}

TEST_F(HostImages, AJpegMayHaveAThumbnailAndBytesAfterItsEnd) {
  const std::string whole = test::jpeg(plain(9, 17, {200, 100, 50}));
  const std::string thumbnail("\xff\xe1\x00\x06\xff\xd8\xff\xd9", 8);
  const std::string contents = whole.substr(0, 2) + thumbnail + whole.substr(2);
  const Image image = decode(contents + "more");
  ASSERT_EQ(image.pixels.size(), 9 * 17 * 3);
  EXPECT_NEAR(image.pixels.values<uint8_t>()[0], 200, 2);
  EXPECT_NEAR(image.pixels.values<uint8_t>().back(), 50, 2);
  EXPECT_TRUE(fails_with([&] { decode(contents.substr(0, contents.size() - 5)); }, {"photo.jpg", "cut short"}));
}

TEST_F(HostImages, AnImageThatIsCutAnywhereOrAlteredIsNamed) {
  const test::Pixels pixels = plain(5, 4, {1, 2, 3});
  for (const std::string& whole : {png(pixels), test::jpeg(pixels)}) {
    for (size_t size = 0; size < whole.size(); ++size) {
      ASSERT_TRUE(fails_with([&] { decode(whole.substr(0, size)); }, {"photo.jpg"})) << size;
    }
  }
  std::string altered = png(pixels);
  altered[45] ^= 1;
  EXPECT_TRUE(fails_with([&] { decode(altered); }, {"photo.jpg", "checksum"}));
  EXPECT_TRUE(fails_with([&] { decode(png({5, 4, 3, "too few pixels"})); }, {"photo.jpg", "damaged"}));
  EXPECT_TRUE(fails_with([&] { decode("<html>404</html>"); }, {"photo.jpg", "neither a JPEG nor a PNG"}));
  EXPECT_TRUE(fails_with([&] { decode(png({20000, 20000, 1, ""})); }, {"photo.jpg", "20000×20000", "limit"}));
}

TEST_F(HostImages, AnIdxFileMustHoldWhatItsHeaderPromises) {
  const std::string whole = idx({2, 1, 3}, "abcdef");
  for (const std::string& contents : {whole, gzip(whole), gzip(whole.substr(0, 9)) + gzip(whole.substr(9))}) {
    const IdxFile file = open_idx(contents);
    EXPECT_EQ(file.shape, (std::vector<int64_t>{2, 1, 3}));
    EXPECT_EQ(file.values.text(), "abcdef");
    for (size_t size = 0; size < contents.size(); ++size) {
      ASSERT_TRUE(fails_with([&] { open_idx(contents.substr(0, size)); }, {"array"})) << size;
    }
  }
  const auto refused = [&](const std::string& contents, std::string_view why) {
    return fails_with([&] { open_idx(contents); }, {"array", why});
  };
  EXPECT_TRUE(refused(whole + "g", "it has more"));
  EXPECT_TRUE(refused(gzip(whole + "g"), "it has more"));
  EXPECT_TRUE(refused(gzip(idx({1 << 30, 3}, "abc")), "only 3"));
  EXPECT_TRUE(refused(gzip(idx({1 << 30, 5}, "abc")), "gunzip"));
  EXPECT_TRUE(refused(idx({~0U, ~0U, ~0U}, "abc"), "limit"));
  EXPECT_TRUE(refused(idx({0, 28, 28}, ""), "empty"));
  EXPECT_TRUE(refused(std::string(whole).replace(2, 1, "\x0d"), "0x0d"));
  EXPECT_TRUE(refused("<html>404</html>", "not an IDX file"));
  std::string altered = gzip(whole);
  altered[altered.size() - 6] ^= 1;
  EXPECT_TRUE(refused(altered, "gzip"));
}

TEST_F(HostImages, AnIdxFolderPairsItsFilesByName) {
  const auto open = [&] { return open_idx_folder(folder().path(), Split::kTraining); };
  folder().write("train-images.idx3-ubyte", idx({3, 1, 2}, "aabbcc"));
  EXPECT_TRUE(fails_with(open, {"train-images.idx3-ubyte", "labels"}));
  folder().write("train-labels-idx1-ubyte.gz", gzip(idx({2}, "\1\1")));
  EXPECT_TRUE(fails_with(open, {"3 images", "2 labels"}));
  folder().write("train-labels-idx1-ubyte", idx({3}, "\1\3\1"));
  const ImageSet set = *open();
  EXPECT_EQ(set.classes, (Names{"0", "1", "2", "3"}));
  EXPECT_EQ(labels_of(set), (std::vector{1, 3, 1}));
  EXPECT_EQ(set.store->read(2).pixels.text(), "cc");
  EXPECT_FALSE(open_idx_folder(folder().path(), Split::kTest));
  folder().write("emnist-train-images-idx3-ubyte", "");
  EXPECT_TRUE(fails_with(open, {"both", "emnist"}));
}

TEST_F(HostImages, ClassFoldersAreSortedAndStraysLeftOut) {
  const auto open = [&] { return open_class_folders(folder().path(), {}); };
  for (const char* stray : {".DS_Store", "README.txt", "cat/._a.jpg", "cat/Thumbs.db", "cat/notes.txt",
                            "cat/.ipynb_checkpoints/a.png", ".git/a.png", "__MACOSX/cat/a.jpg", "docs/a.txt"}) {
    folder().write(stray, "stray");
  }
  EXPECT_TRUE(fails_with(open, {"neither IDX files", "subfolder"}));
  uint8_t order = 0;
  for (const char* name : {"Zebra/z.png", "cat/B.JPEG", "cat/b.PNG", "cat/a/c.jpg", "dög 1/d.png"}) {
    folder().write(name, png(plain(1, 1, {order++})));
  }
  std::filesystem::create_directory_symlink("..", folder() / "cat/loop");
  const ImageSet set = open();
  EXPECT_EQ(set.classes, (Names{"Zebra", "cat", "dög 1"}));
  ASSERT_EQ(labels_of(set), (std::vector{0, 1, 1, 1, 2}));
  for (uint8_t i = 0; i < order; ++i) EXPECT_EQ(set.store->read(i).pixels.values<uint8_t>()[0], i);

  const std::string identity = set.identity();
  folder().write("cat/b.PNG", png(plain(1, 1, {99})));
  EXPECT_NE(open().identity(), identity);
  folder().write("train/cat/a.png", png(plain(1, 1, {0})));
  EXPECT_TRUE(fails_with(open, {"parts of a data set", "train"}));
}

TEST_F(HostImages, OtherLayoutsAreRecognisedAndAccentsAndPaddingDoNotMatter) {
  const auto open = [&](const char* name) { return open_class_folders(folder() / name, {}); };
  std::string padded = jpeg(plain(3, 2, {9}));
  padded.insert(padded.find("\xff\xda"), 3, '\0');
  for (const char* name : {"seg_test/cafe\u0301", "seg_test/dog", "seg_train/cafe\u0301", "seg_train/dog"}) {
    folder().write(Path("parts") / name / "a.jpg", padded);
  }
  EXPECT_TRUE(fails_with([&] { open("parts"); }, {"parts of a data set", "seg_train"}));
  EXPECT_EQ(open("parts/seg_train").classes, (Names{"caf\u00e9", "dog"}));
  EXPECT_EQ(open("parts/seg_train").store->read(0).shape.height, 3);
  folder().write("mnist/raw/train-images-idx3-ubyte", "");
  EXPECT_TRUE(fails_with([&] { open("mnist"); }, {"raw/train-images-idx3-ubyte", "the folder that has both"}));
}

TEST_F(HostImages, AFractionIsHeldOutOfEveryClassAndNeverTakesAWholeOne) {
  ImageSet set{.name = "pets", .classes = {"a", "b", "c", "unused"}};
  for (const int32_t label : {0, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2})
    set.entries.push_back({std::ssize(set.entries), label});
  const auto [kept, held_out] = set.hold_out(0.25, {});
  EXPECT_EQ(labels_of(kept), (std::vector{0, 1, 1, 1, 1, 1, 2, 2, 2}));
  EXPECT_EQ(labels_of(held_out), (std::vector{1, 1, 2}));
  EXPECT_EQ(held_out.entries.front().image, 6);
  EXPECT_EQ(labels_of(set.hold_out(0.99, 1).first), (std::vector{0, 1, 2}));
  EXPECT_TRUE(fails_with([&] { set.hold_out(0.01, 1); }, {"--val-fraction", "none of the 12", "pets"}));

  // Some seed holds out each image of the two larger classes.
  std::set<int64_t> ever_held;
  for (uint64_t seed = 0; seed < 40; ++seed) {
    const auto [rest, sample] = set.hold_out(0.25, seed);
    EXPECT_EQ(labels_of(rest), labels_of(kept));
    EXPECT_EQ(labels_of(sample), labels_of(held_out));
    for (const ImageSet::Entry& entry : sample.entries) ever_held.insert(entry.image);
  }
  EXPECT_EQ(ever_held.size(), 11);

  ImageSet renamed = held_out;
  EXPECT_EQ(renamed.relabel({"b", "a"}), "c");
  EXPECT_EQ(renamed.relabel({"c", "x", "y", "b"}), std::nullopt);
  EXPECT_EQ(labels_of(renamed), (std::vector{3, 3, 0}));
}

TEST_F(HostImages, AFileThatIsReplacedAfterItWasListedIsNotRead) {
  for (const char* name : {"a/0.png", "a/1.png"}) folder().write(name, png(plain(2, 2, {10})));
  const ImageSet set = open_class_folders(folder().path(), {});
  const auto listed = std::filesystem::last_write_time(folder() / "a/1.png");
  std::filesystem::last_write_time(folder().write("a/1.png", png(plain(2, 2, {20}))), listed - std::chrono::hours(1));
  EXPECT_EQ(set.store->read(0).shape.width, 2);
  EXPECT_TRUE(fails_with([&] { set.store->read(1); }, {"a/1.png", "changed during the run"}));
}

TEST_F(HostImages, PreprocessingCropsShiftsMirrorsAndConvertsChannels) {
  const auto same = [](const std::vector<float>& actual, const std::vector<double>& expected) {
    return test::all_close(actual, expected, 1e-6, 1e-6);
  };
  const test::Pixels wide{2, 4, 1, "\1\2\3\4\5\6\7\10"};
  const ImageInput square = raw_input(1, 2, 2);
  EXPECT_TRUE(same(view(wide, square), {2, 3, 6, 7}));
  EXPECT_TRUE(same(view(wide, square, {.mirrored = true}), {3, 2, 7, 6}));
  EXPECT_TRUE(same(view(wide, square, {.down = 1, .right = -1}), {5, 6, 0, 0}));
  EXPECT_TRUE(same(view(plain(1, 1, {100, 200, 50}), raw_input(1, 1, 1)), {153}));
  EXPECT_TRUE(same(view(plain(1, 1, {51}), ImageInput::whole(3, 1, 1)),
                   {(0.2 - 0.485) / 0.229, (0.2 - 0.456) / 0.224, (0.2 - 0.406) / 0.225}));
}

TEST_F(HostImages, ResizingKeepsTheCentreOfARampAndTakesAnyProportions) {
  test::Pixels ramp{40, 80, 1};
  for (int i = 0; i < 40 * 80; ++i) ramp.bytes += static_cast<char>(2 * (i % 80));
  ImageInput input = raw_input(1, 4, 4);
  input.crop_fraction = 0.5;
  // Scaled by a fifth, the crop's columns are centred on the original's 32, 37, 42 and 47.
  const std::vector<float> values = view(ramp, input);
  EXPECT_TRUE(test::all_close(std::span(values).first(4), std::vector<double>{64, 74, 84, 94}, 0, 0.01));

  for (const int height : {1, 3, 31, 3000}) {
    for (const int width : {1, 7, 100}) {
      for (const bool bicubic : {false, true}) {
        input = raw_input(3, 9, 12);
        input.bicubic = bicubic;
        EXPECT_TRUE(test::all_close(view(plain(height, width, {77}), input), std::vector(9 * 12 * 3, 77.0), 0, 0.01))
            << height << " by " << width;
      }
    }
  }
}

TEST_F(HostImages, AugmentationTakesEveryShiftAndOnlyWhatIsAskedFor) {
  const auto variations = [](const Augmentation& augmentation) {
    std::set<std::tuple<int64_t, int64_t, bool>> seen;
    for (int64_t position = 0; position < 1000; ++position) {
      const Variation one = augmentation.at(position, raw_input(1, 8, 16));
      seen.emplace(one.down, one.right, one.mirrored);
    }
    return seen;
  };
  EXPECT_EQ(variations({}), (std::set<std::tuple<int64_t, int64_t, bool>>{{0, 0, false}}));
  EXPECT_EQ(variations({.flip = true}).size(), 2);
  EXPECT_EQ(variations({.crop = true}).size(), 3 * 5);
  EXPECT_EQ(*variations({.crop = true, .flip = true}).rbegin(), std::tuple(1, 2, true));
}

TEST_F(HostImages, ALoaderGivesTheSameValuesHoweverSamplesAreDealtOrAnnounced) {
  for (int image = 0; image < 4; ++image) {
    test::Pixels pixels{8, 8, 1};
    for (const int32_t value : test::random_ids(64, 256, image)) pixels.bytes += static_cast<char>(value);
    folder().write("a/" + std::to_string(image) + ".png", png(pixels));
  }
  folder().write("a/4.png", "damaged");
  const ImageSet set = open_class_folders(folder().path(), {});
  const Augmentation augmentation{.crop = true, .flip = true, .key = 5};
  ImageLoader alone(set, raw_input(1, 8, 8), augmentation, 1), ahead(set, raw_input(1, 8, 8), augmentation, 3);
  const Samples first{{3}, 10}, second{{0, 2, 1, 3}, 11}, damaged{{4}, 15};
  ahead.start(second);
  ahead.start(damaged);
  std::vector<float> values = ahead.take(first);
  std::ranges::copy(ahead.take(second), std::back_inserter(values));
  EXPECT_TRUE(test::same_bits(values, alone.take({{3, 0, 2, 1, 3}, 10})));
  EXPECT_FALSE(test::same_bits(values, alone.take({{3, 0, 2, 1, 3}, 20})));
  EXPECT_TRUE(ahead.take({}).empty());
  EXPECT_TRUE(fails_with([&] { ahead.take(damaged); }, {"4.png"}));
}

}  // namespace
}  // namespace fsdp::data
