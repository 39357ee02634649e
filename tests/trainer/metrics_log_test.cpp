// tests/parity checks the events' contents and checksums.
#include "trainer/metrics_log.h"

#include <algorithm>
#include <set>

#include "tests/support/expect.h"

namespace fsdp::trainer {
namespace {

namespace fs = std::filesystem;

/// In the order in which TensorBoard reads them.
std::set<Path> event_files(const Path& run) { return {fs::directory_iterator(run / "tensorboard"), {}}; }

/// The steps of all event files, where each is below 128. Those that start a session are negative. A record has 12
/// bytes before its event and 4 after.
std::vector<int> steps_in(const Path& run) {
  std::string files;
  for (const Path& path : event_files(run)) files += test::file_contents(path);
  std::vector<int> steps;
  for (std::string_view rest = files; !rest.empty(); rest = rest.substr(16 + static_cast<unsigned char>(rest[0]))) {
    if (rest[21] == 0x10) steps.push_back(rest.substr(23).starts_with("\x3a\x02\x08\x01") ? -rest[22] : rest[22]);
  }
  return steps;
}

void record(const Path& run, int64_t kept, int64_t last, double loss) {
  const MetricsLog log(run, kept);
  for (int64_t step = kept + 1; step <= last; ++step) log.record({.step = step, .loss = loss});
}

TEST(HostMetricsLog, ARunThatGoesOnFromAnEarlierStepHasEachStepOnce) {
  const test::ScratchFolder run;
  record(run.path(), 0, 5, 1.5);
  const Path first = *event_files(run.path()).begin();
  const std::string before = test::file_contents(first);
  for (const Path& torn : {first, run / "metrics.jsonl"}) fs::resize_file(torn, fs::file_size(torn) - 3);
  record(run.path(), 3, 6, 2.5);

  // A TensorBoard that is watching needs the first file to stay, and the new session to make it forget steps 4 and 5.
  const std::string events = test::file_contents(first);
  EXPECT_EQ(steps_in(run.path()), (std::vector{1, 2, 3, -4, -4, 4, 5, 6}));
  EXPECT_EQ(events.substr(0, before.size() / 2), before.substr(0, before.size() / 2));
  std::string lines;
  for (int step = 1; step <= 6; ++step) {
    lines += R"({"step": )" + std::to_string(step) + R"(, "loss": )" + (step <= 3 ? "1.5" : "2.5") +
             R"(, "grad_norm": 0, "lr": 0, "step_ms": 0, "peak_bytes": 0})" + "\n";
  }
  EXPECT_EQ(test::file_contents(run / "metrics.jsonl"), lines);

  record(run.path(), 0, 2, 1);
  EXPECT_EQ(steps_in(run.path()), (std::vector{-1, -1, 1, 2}));
  EXPECT_EQ(std::ranges::count(test::file_contents(run / "metrics.jsonl"), '\n'), 2);
}

TEST(HostMetricsLog, AFileThatHasBeenEditedLosesOnlyTheStepsThatAreUndone) {
  const test::ScratchFolder run;
  const std::string kept = "\xEF\xBB\xBF{\"step\":1}\r\n\n# notes\n{\"note\": 9}\n{\"loss\":1,\"step\":2}\n";
  run.write("metrics.jsonl", kept + "{\"step\":3}\nit spiked here\n{\"step\": 4}\nno line end");
  record(run.path(), 2, 2, 0);
  EXPECT_EQ(test::file_contents(run / "metrics.jsonl"), kept + "it spiked here\nno line end\n");
}

}  // namespace
}  // namespace fsdp::trainer
