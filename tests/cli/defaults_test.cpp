// What the commands do where no option says.
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "tests/cli/command.h"
#include "tests/data/image_files.h"

namespace fsdp::test {
namespace {

using nlohmann::json;

class Defaults : public CommandTest {
 protected:
  /// Trains as one process, with no option but these.
  Result run(const std::string& arguments) const {
    return fsdp(kNoLauncher, "train --threads 1 --device cpu " + arguments);
  }

  double rate(const Path& out, int step) const { return metrics(out).at(step - 1).at("lr").get<double>(); }
};

TEST_F(Defaults, ALoadedLanguageModelGetsAFineTuningRateAndAWarmUp) {
  const Result base = run("--model tiny --data text.txt --steps 5 --out base");
  ASSERT_TRUE(succeeded(base));
  EXPECT_TRUE(logged(base, {"learning rate 0.001 (the default for random weights), with no warm-up"}));
  EXPECT_DOUBLE_EQ(rate("base", 1), 1e-3);

  const std::string tune = "--model base/model --data text.txt --global-batch 2 --steps 25 ";
  const Result tuned = run(tune + "--out tuned");
  ASSERT_TRUE(succeeded(tuned));
  EXPECT_TRUE(logged(tuned, {"learning rate 5e-05 (the default for fine-tuning)", "a warm-up of 3 steps"}));
  EXPECT_DOUBLE_EQ(rate("tuned", 1), 5e-5 / 3);
  EXPECT_DOUBLE_EQ(rate("tuned", 3), 5e-5);

  ASSERT_TRUE(succeeded(run(tune + "--out given --lr 1e-3 --warmup 0")));
  EXPECT_DOUBLE_EQ(rate("given", 1), 1e-3);
  ASSERT_TRUE(succeeded(run(tune + "--out sgd --optimizer sgd")));
  EXPECT_DOUBLE_EQ(rate("sgd", 3), 1e-3);
  EXPECT_TRUE(failed_once(run(tune + "--out refused --min-lr 1e-4"), {"above --lr 5e-05", "the default"}));
}

TEST_F(Defaults, ALoadedImageModelGetsAFineTuningRateAndAWarmUp) {
  folder().write("pets/cat/0.png", png(plain(8, 8, {200, 0, 0})));
  folder().write("pets/dog/0.png", png(plain(8, 8, {0, 200, 0})));
  const std::string options = "--data pets --image-size 8 --global-batch 2 --steps 4 ";
  ASSERT_TRUE(succeeded(run(options + "--model resnet8 --out base")));
  EXPECT_DOUBLE_EQ(rate("base", 1), 1e-3);
  ASSERT_TRUE(succeeded(run(options + "--model base/model --out tuned")));
  EXPECT_DOUBLE_EQ(rate("tuned", 1), 5e-5);
  EXPECT_DOUBLE_EQ(rate("tuned", 2), 1e-4);
}

// The checkpoint records what version 0.1.0 took by default.
TEST_F(Defaults, AResumedRunKeepsItsRateAndWarmUp) {
  ASSERT_TRUE(succeeded(run("--model tiny --data text.txt --steps 1 --out base")));
  const std::string tune = "--model base/model --data text.txt --global-batch 2 --steps 20 ";
  ASSERT_TRUE(succeeded(run(tune + "--out whole --lr 1e-3 --warmup 0")));
  ASSERT_TRUE(succeeded(run(tune + "--out parts --lr 1e-3 --warmup 0 --stop-after 1")));
  ASSERT_TRUE(succeeded(run(tune + "--out parts --resume")));
  EXPECT_TRUE(weights("parts") == weights("whole"));
}

TEST_F(Defaults, APresetWithTheNameOfATrainedModelSaysThatItIsRandom) {
  // The warning comes before the data is looked for, which spares this test a large model.
  EXPECT_TRUE(logged(run("--model gpt2 --data absent.txt --out run"),
                     {"warning", "RANDOM weights and no tokenizer", "--model openai-community/gpt2"}));
  EXPECT_TRUE(logged(run("--model resnet18 --data absent --out run"), {"RANDOM", "--model timm/resnet18.a1_in1k"}));
  std::filesystem::rename(folder() / "tiny", folder() / "gpt2");
  const Result own = run("--model gpt2 --data text.txt --steps 1 --out run");
  EXPECT_TRUE(succeeded(own));
  EXPECT_FALSE(logged(own, {"RANDOM"}));
}

}  // namespace
}  // namespace fsdp::test
