// Runs that release 0.1.0 began. In stored/release-0.1.0, it trained on each of the two files with kOptions. A run's
// folder holds the checkpoint of --stop-after 2, and in unbroken.jsonl the metrics of the same run without that stop.
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "tests/cli/command.h"

namespace fsdp::test {
namespace {

class EarlierRelease : public CommandTest {
 protected:
  static constexpr const char* kOptions =
      "--model small --device cpu --threads 1 --optimizer sgd --momentum 0 --lr 0.5 --global-batch 4 --epochs 2 "
      "--val-fraction 0.2";

  EarlierRelease() {
    using std::filesystem::copy_options;
    std::filesystem::copy(FSDP_STORED_RUNS, folder().path(),
                          copy_options::recursive | copy_options::overwrite_existing);
  }

  /// Finishes the run in two jobs, so that the second goes on from a checkpoint of this release. Returns the first.
  Result finish(const std::string& run, const std::string& data) const {
    Result first =
        fsdp(kNoLauncher, fmt::format("train {} --data {} --out {} --resume --stop-after 3", kOptions, data, run));
    EXPECT_TRUE(succeeded(first));
    EXPECT_TRUE(succeeded(fsdp(2, "train --resume --out " + run)));

    folder().write("unbroken/metrics.jsonl", file_contents(folder() / run / "unbroken.jsonl"));
    const nlohmann::json steps = metrics(run), expected = metrics("unbroken");
    EXPECT_EQ(steps.size(), expected.size());
    for (size_t i = 0; i < std::min(steps.size(), expected.size()); ++i) {
      EXPECT_NEAR(steps[i]["loss"].get<double>(), expected[i]["loss"].get<double>(), 1e-5) << "step " << i + 1;
    }
    EXPECT_NEAR(steps.back().value("val_loss", 0.0), expected.back()["val_loss"].get<double>(), 1e-5);
    return first;
  }
};

TEST_F(EarlierRelease, ARunOnTextGoesOnWithItsOwnSamples) {
  EXPECT_FALSE(logged(finish("text", "text.txt"), {"warning"}));
}

TEST_F(EarlierRelease, ARunOnRecordsKeepsItsValidationRecordsAndWarnsOfTheCorrectedReading) {
  EXPECT_TRUE(logged(finish("records", "records.jsonl"), {"warning", "might not go on with the same samples"}));
}

}  // namespace
}  // namespace fsdp::test
