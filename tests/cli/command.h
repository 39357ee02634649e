// Runs the fsdp executable as a user would.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <sys/types.h>

#include <string>
#include <vector>

#include "tests/support/expect.h"

namespace fsdp::test {

struct Result {
  int status;
  std::string output;
  std::string log;
};

/// A job that runs beside the test, under mpirun unless `ranks` is 0. Whatever is left of it is killed with this.
class RunningJob {
 public:
  /// `wrapper` is a command such as nohup, which comes before the launcher.
  RunningJob(const Path& folder, int ranks, const std::string& arguments, const std::string& wrapper = "");
  RunningJob(const RunningJob&) = delete;
  RunningJob& operator=(const RunningJob&) = delete;
  ~RunningJob();

  /// Returns once the job has logged `text`, or false if it ends or takes too long first.
  bool await(std::string_view text);
  /// Likewise once `done` is true.
  bool poll_until(const std::function<bool()>& done);
  void signal_launcher(int signal) const;
  void signal_rank(int rank, int signal) const;
  /// From now on the rank cannot write past `bytes` in any file, which it meets as it does a full disk.
  void limit_file_size(int rank, int64_t bytes) const;
  /// The most of a rank's proportional set size, looking until the job ends.
  int64_t watch_memory(int rank);
  /// The status is as the shell gives it, or -1 if the job did not end in time.
  Result wait();

 private:
  pid_t rank_id(int rank) const;

  Path folder_;
  pid_t launcher_ = 0;
  std::optional<int> status_;
};

/// A scratch folder to work in, which holds text.txt and tiny/config.json.
class CommandTest : public testing::Test {
 protected:
  static constexpr int kNoLauncher = 0;
  static constexpr const char* kTrain =
      "train --model tiny --data text.txt --out run --steps 3 --threads 1 --device cpu ";

  CommandTest();

  /// Quoted for the shell.
  static std::string executable();

  const ScratchFolder& folder() const { return folder_; }

  /// `arguments` go through the shell, and so does `prefix`, which comes before the launcher. A later `--name value`
  /// replaces an earlier one, whereas `--name=value` is always passed on.
  Result fsdp(int ranks, const std::string& arguments, const std::string& prefix = "") const;
  /// Likewise with any launcher.
  Result launch(const std::string& launcher, const std::string& arguments, const std::string& prefix = "") const;
  /// What rank 1 has besides the variables and the arguments of rank 0.
  struct SecondRank {
    std::string variables, arguments;
  };
  Result fsdp_on_unlike_ranks(const std::string& arguments, const SecondRank& second,
                              const std::string& prefix = "") const;
  /// Trains the tiny model on the text for a few steps. Later options override earlier ones.
  Result train(int ranks, const std::string& arguments) const;

  std::string weights(const Path& run) const { return file_contents(folder_ / run / "model" / "model.safetensors"); }
  /// The lines of a run's metrics.jsonl.
  nlohmann::json metrics(const Path& run) const;

 private:
  ScratchFolder folder_;
};

testing::AssertionResult logged(const Result& result, const std::vector<std::string_view>& parts);
testing::AssertionResult succeeded(const Result& result);
/// A plain failure, not a crash or a timeout, with exactly one error message, which has each of `parts`.
testing::AssertionResult failed_once(const Result& result, const std::vector<std::string_view>& parts);

}  // namespace fsdp::test
