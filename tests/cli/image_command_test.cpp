// The commands on images.
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "tests/cli/command.h"
#include "tests/data/image_files.h"

namespace fsdp::test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

/// Has IDX files in digits/, and in pets/ three classes that differ in colour.
class ImageCommand : public CommandTest {
 protected:
  static constexpr const char* kPets = "--model resnet8 --data pets --image-size 8 --global-batch 5 --micro-batch 2 ";

  ImageCommand() {
    write_digits("train", 40);
    write_digits("t10k", 11);
    for (int i = 0; i < 4; ++i) {
      const auto level = static_cast<uint8_t>(120 + 30 * i);
      folder().write(fmt::format("pets/cat/{}.JPG", i), jpeg(plain(9 + i, 14, {level, 0, 0})));
      folder().write(fmt::format("pets/dog/{}.png", i), png(plain(8, 5 + i, {0, level, 0, 255})));
      folder().write(fmt::format("pets/eel/{}.png", i), png(plain(20, 20, {level})));
    }
  }

  json evaluate(int ranks, const std::string& arguments) const {
    const Result result = fsdp(ranks, "eval --json --device cpu --threads 1 " + arguments);
    EXPECT_TRUE(succeeded(result));
    return json::parse(result.output);
  }

  json config(const Path& run) const { return json::parse(file_contents(folder() / run / "model/config.json")); }

  void expect_refused(int ranks, const std::string& arguments, const std::vector<std::string_view>& parts) const {
    EXPECT_TRUE(failed_once(train(ranks, arguments), parts)) << arguments;
    EXPECT_FALSE(fs::exists(folder() / "run")) << arguments;
  }

 private:
  /// Noisy stripes, which run across in class 0 and down in class 1.
  void write_digits(const std::string& split, uint32_t count) const {
    std::string pixels, labels;
    for (uint32_t image = 0; image < count; ++image) {
      labels += static_cast<char>(image % 2);
      const std::vector<int32_t> noise = random_ids(6 * 8, 50, count + image);
      for (int i = 0; i < 6 * 8; ++i) pixels += static_cast<char>((image % 2 == 0 ? i / 8 : i) % 2 * 200 + noise[i]);
    }
    folder().write("digits/" + split + "-images-idx3-ubyte.gz", gzip(idx({count, 6, 8}, pixels)));
    folder().write("digits/" + split + "-labels-idx1-ubyte", idx({count}, labels));
  }
};

TEST_F(ImageCommand, LearnsIdxFilesAndEvaluatesItsExportWithNoOptions) {
  const Result result = train(2, "--model resnet8 --data digits --steps 40 --global-batch 8 --eval-every 25");
  ASSERT_TRUE(succeeded(result));
  EXPECT_TRUE(logged(result, {"40 images in 2 classes, as 8×6 grey", "images/s", "val_accuracy 1.0000"}));
  const json steps = metrics("run");
  EXPECT_TRUE(steps[24].contains("val_accuracy"));
  EXPECT_FALSE(steps[25].contains("val_accuracy"));
  EXPECT_EQ(config("run")["pretrained_cfg"]["input_size"], json({1, 6, 8}));

  // The last round has one image on one rank, and none on the others.
  const json score = evaluate(3, "--model run/model --data digits --micro-batch 5");
  EXPECT_EQ(score["accuracy"], 1);
  EXPECT_EQ(score["targets"], 11);
  EXPECT_NEAR(score["loss"].get<double>(), steps[39]["val_loss"].get<double>(), 1e-5);

  const Result tuned = train(kNoLauncher, "--model run/model --data pets --out tuned --val-fraction 0.25");
  EXPECT_TRUE(logged(tuned, {"3 classes are not the model's 2", "new head", "9 images in 3 classes, as 8×6 grey"}));
  EXPECT_EQ(config("tuned")["label_names"], json({"cat", "dog", "eel"}));
  EXPECT_TRUE(failed_once(fsdp(2, "eval --model run/model --data pets"), {"pets", "'cat'", "not among the 2"}));
}

TEST_F(ImageCommand, ClassesAreMatchedByName) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, kPets + std::string("--steps 40 --global-batch 6 --micro-batch 6"))));
  EXPECT_EQ(evaluate(kNoLauncher, "--model run/model --data pets")["accuracy"], 1);
  const Result again = train(kNoLauncher, "--model run/model --data pets --out again");
  EXPECT_TRUE(succeeded(again));
  EXPECT_FALSE(logged(again, {"new head"}));

  fs::remove_all(folder() / "pets/cat");
  fs::rename(folder() / "pets/dog/0.png", folder() / "pets/eel/dog.png");
  EXPECT_EQ(evaluate(kNoLauncher, "--model run/model --data pets")["accuracy"], 7.0 / 8);
}

TEST_F(ImageCommand, AResumedRunWithAugmentationHasTheBytesOfAWholeOne) {
  const std::string uncropped = kPets + std::string("--steps 5 --random-flip --freeze 'layer1.*' ");
  const std::string options = uncropped + "--random-crop ";
  // Micro-batches of 2, 2 and 1 leave the fourth rank with none.
  ASSERT_TRUE(succeeded(train(4, options + "--out whole")));
  ASSERT_TRUE(succeeded(train(4, options + "--stop-after 2 --recompute")));
  ASSERT_TRUE(succeeded(train(4, options + "--resume --offload disk")));
  EXPECT_TRUE(weights("run") == weights("whole"));

  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "export run copy/model")));
  EXPECT_TRUE(weights("copy") == weights("whole"));
  EXPECT_EQ(config("copy"), config("whole"));

  // Each step is one round here too, so batch norm sees the same images, with the same crops.
  ASSERT_TRUE(succeeded(train(kNoLauncher, options + "--micro-batch 5 --out alone")));
  ASSERT_TRUE(succeeded(train(kNoLauncher, uncropped + "--micro-batch 5 --out uncropped")));
  const auto first_loss = [&](const char* run) { return metrics(run)[0]["loss"].get<double>(); };
  EXPECT_NEAR(first_loss("alone"), first_loss("whole"), 1e-5);
  EXPECT_GT(std::abs(first_loss("uncropped") - first_loss("whole")), 1e-3);

  EXPECT_TRUE(failed_once(train(kNoLauncher, options + "--resume --image-size 9"), {"--image-size is '9x9'"}));
  fs::remove(folder() / "pets/eel/3.png");
  EXPECT_TRUE(failed_once(train(kNoLauncher, options + "--resume"), {"--data is '11 images"}));
}

TEST_F(ImageCommand, BatchNormKeepsItsBatchOnOtherRanksOrWarns) {
  const std::string options = "--model resnet8 --data digits --steps 4 --global-batch 12 --optimizer sgd --lr 0.01 ";
  ASSERT_TRUE(succeeded(train(3, options + "--out whole")));
  ASSERT_TRUE(succeeded(train(3, options + "--stop-after 2")));
  ASSERT_TRUE(succeeded(train(kNoLauncher, options + "--resume --stop-after 3")));
  EXPECT_NEAR(metrics("run")[2]["loss"].get<double>(), metrics("whole")[2]["loss"].get<double>(), 1e-5);
  EXPECT_TRUE(logged(train(kNoLauncher, options + "--resume --micro-batch 4"), {"times ranks is '4' and was '12'"}));
}

TEST_F(ImageCommand, AValidationImageThatCannotBeDecodedLosesNoTraining) {
  const std::string sound = jpeg(plain(8, 8, {200, 0, 0}));
  for (int i = 0; i < 128; ++i) folder().write(fmt::format("valid/cat/{:03}.jpg", i), sound);
  // Its scan names a component that the frame lacks. Only every other file is decoded at the start.
  folder().write("valid/cat/007.jpg", std::string(sound).replace(sound.find("\xff\xda") + 5, 1, "\x77"));
  const std::string options = kPets + std::string("--val-data valid --micro-batch 3 ");
  EXPECT_TRUE(failed_once(train(2, options), {"valid/cat/007.jpg"}));
  EXPECT_TRUE(metrics("run").empty());
  // A run that resumes meets it only after it has trained.
  ASSERT_TRUE(succeeded(train(2, kPets + std::string("--micro-batch 3 --stop-after 1"))));
  EXPECT_TRUE(failed_once(train(2, options + "--resume"), {"valid/cat/007.jpg", "Step 3 is saved", "--resume"}));
  EXPECT_EQ(metrics("run").size(), 3);
  ASSERT_TRUE(succeeded(train(2, options + "--resume")));
  EXPECT_TRUE(fs::exists(folder() / "run/model/model.safetensors"));
}

TEST_F(ImageCommand, HalfTypesAndReplicasFollowThePlainRun) {
  const std::string options = kPets + std::string("--optimizer sgd --lr 0.01 --val-fraction 0.25 --micro-batch 3 ");
  ASSERT_TRUE(succeeded(train(2, options)));
  const json expected = metrics("run")[2];
  for (const auto& [setting, tolerance] : std::vector<std::pair<std::string, double>>{
           {"--shard-size 1", 1e-5}, {"--param-dtype bf16", 3e-2}, {"--param-dtype fp16", 3e-2}}) {
    ASSERT_TRUE(succeeded(train(2, options + setting + " --out other --overwrite")));
    const json last = metrics("other")[2];
    for (const char* key : {"loss", "val_loss"})
      EXPECT_NEAR(last[key].get<double>(), expected[key].get<double>(), tolerance) << setting;
  }
}

TEST_F(ImageCommand, RefusesWhatIsForAnotherKindOfModel) {
  const std::string pets = kPets;
  expect_refused(kNoLauncher, pets + "--seq-len 8", {"--seq-len", "images"});
  expect_refused(kNoLauncher, pets + "--dropout 0.1", {"--dropout"});
  expect_refused(kNoLauncher, pets + "--data text.txt", {"text.txt is a file"});
  expect_refused(kNoLauncher, pets + "--eval-every 2", {"--eval-every", "--val-data"});
  expect_refused(kNoLauncher, "--random-flip", {"tiny takes no images", "--random-flip"});
  expect_refused(kNoLauncher, "--data pets", {"pets is a folder", "resnet18"});
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "eval --model tiny --data text.txt --image-size 8"), {"--image-size"}));
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "bench mlp --random-crop"), {"mlp takes no images"}));
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "generate --model resnet8 --prompt a"), {"an image model"}));
  EXPECT_TRUE(failed_once(fsdp(kNoLauncher, "tokenize --model resnet8 --data text.txt"), {"an image model"}));
}

TEST_F(ImageCommand, BadDataIsOneErrorBeforeTheFirstStep) {
  const std::string pets = kPets;
  expect_refused(2, pets + "--image-size 4", {"one value per channel", "--global-batch", "--image-size above 4"});
  expect_refused(kNoLauncher, pets + "--data missing", {"missing", "No such file"});
  expect_refused(kNoLauncher, pets + "--val-data digits", {"t10k", "the class '0'"});
  fs::resize_file(folder() / "digits/t10k-images-idx3-ubyte.gz", 100);
  expect_refused(2, pets + "--data digits", {"t10k-images-idx3-ubyte.gz", "cut short"});

  fs::create_directories(folder() / "copies/0");
  fs::copy(folder() / "pets", folder() / "copies/0", fs::copy_options::recursive);
  fs::copy(folder() / "pets", folder() / "copies/1", fs::copy_options::recursive);
  fs::rename(folder() / "copies/1/cat/0.JPG", folder() / "copies/1/dog/0.JPG");
  EXPECT_TRUE(failed_once(fsdp_on_unlike_ranks(kTrain + pets + "--data copies/0", {.arguments = "--data copies/1"}),
                          {"disagree on the data"}));

  fs::resize_file(folder() / "pets/cat/2.JPG", 400);
  expect_refused(3, pets, {"pets/cat/2.JPG", "cut short"});
  for (const char* name : {"pets/cat", "pets/dog"}) fs::remove_all(folder() / name);
  expect_refused(kNoLauncher, pets, {"just one class", "'eel'"});
}

TEST_F(ImageCommand, BenchTimesResNet18) {
  const Result result =
      fsdp(kNoLauncher, "bench resnet18 --steps 1 --global-batch 2 --image-size 8 --device cpu --json");
  ASSERT_TRUE(succeeded(result));
  const json figures = json::parse(result.output);
  EXPECT_GT(figures["step_ms"], 0);
  EXPECT_GT(figures["peak_bytes"], 16 * 11'181'642);
}

}  // namespace
}  // namespace fsdp::test
