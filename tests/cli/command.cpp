#include "tests/cli/command.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <thread>

namespace fsdp::test {
namespace {

// Open MPI leaks, so the leak checker watches only runs without it. Launchers that share a session folder can
// remove it under each other.
constexpr std::string_view kLauncher =
    "env ASAN_OPTIONS=detect_leaks=0 OMPI_MCA_orte_top_session_dir=${TMPDIR:-/tmp}/ompi.$$ '" FSDP_MPIRUN
    "' --allow-run-as-root --oversubscribe --bind-to none -np";

std::vector<std::string> lines_of(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

/// Splits at the spaces that are outside single quotes.
std::vector<std::string> words_of(const std::string& arguments) {
  std::vector<std::string> words(1);
  bool quoted = false;
  for (const char letter : arguments) {
    if (letter == '\'') quoted = !quoted;
    if (letter == ' ' && !quoted) {
      words.emplace_back();
    } else {
      words.back() += letter;
    }
  }
  return words;
}

/// Tests add their own options to common ones. This drops each `--name value` that is given again.
std::string without_overridden(const std::string& arguments) {
  const std::vector<std::string> words = words_of(arguments);
  std::string kept;
  for (auto word = words.begin(); word != words.end(); ++word) {
    const bool has_value = word + 1 != words.end() && !word[1].empty() && !word[1].starts_with("--");
    if (word->starts_with("--") && *word != "--freeze" && has_value && std::count(word, words.end(), *word) > 1) {
      word += *word == "--betas" ? 2 : 1;
    } else {
      kept += *word + " ";
    }
  }
  return kept;
}

}  // namespace

RunningJob::RunningJob(const Path& folder, int ranks, const std::string& arguments, const std::string& wrapper)
    : folder_(folder) {
  write_file(folder / ".job", "");
  const std::string command = fmt::format(
      R"(cd '{}' && exec {} {} sh -c 'echo $$ >.pid${{OMPI_COMM_WORLD_RANK:-0}} && exec "$0" "$@"' '{}' {} </dev/null >.job 2>&1)",
      folder.string(), wrapper, ranks == 0 ? "" : fmt::format("{} {}", kLauncher, ranks), FSDP_EXECUTABLE,
      without_overridden(arguments));
  const std::array<const char*, 4> words{"sh", "-c", command.c_str(), nullptr};
  EXPECT_EQ(posix_spawnp(&launcher_, "sh", nullptr, nullptr, const_cast<char**>(words.data()), environ), 0);
}

RunningJob::~RunningJob() {
  if (status_ || launcher_ == 0) return;
  signal_launcher(SIGTERM);  // It kills the ranks, and a lone process stops.
  waitpid(launcher_, nullptr, 0);
}

bool RunningJob::poll_until(const std::function<bool()>& done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(120);
  while (!done() && !status_ && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    if (int status = 0; waitpid(launcher_, &status, WNOHANG) == launcher_)
      status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return done();
}

bool RunningJob::await(std::string_view text) {
  return poll_until([&] { return file_contents(folder_ / ".job").find(text) != std::string::npos; });
}

void RunningJob::signal_launcher(int signal) const { kill(launcher_, signal); }

pid_t RunningJob::rank_id(int rank) const { return std::stoi(file_contents(folder_ / fmt::format(".pid{}", rank))); }

void RunningJob::signal_rank(int rank, int signal) const { kill(rank_id(rank), signal); }

void RunningJob::limit_file_size(int rank, int64_t bytes) const {
  const rlimit limit{static_cast<rlim_t>(bytes), static_cast<rlim_t>(bytes)};
  prlimit(rank_id(rank), RLIMIT_FSIZE, &limit, nullptr);  // It fails if the rank has ended already.
}

int64_t RunningJob::watch_memory(int rank) {
  const pid_t pid = rank_id(rank);
  int64_t most_kib = 0;
  poll_until([&] {
    std::ifstream sizes(fmt::format("/proc/{}/smaps_rollup", pid));
    int64_t kib = 0;
    for (std::string word; sizes >> word;) {
      if (word == "Pss:" && sizes >> kib) most_kib = std::max(most_kib, kib);
    }
    return status_.has_value();
  });
  return most_kib << 10;
}

Result RunningJob::wait() {
  poll_until([&] { return status_.has_value(); });
  return {.status = status_.value_or(-1), .log = file_contents(folder_ / ".job")};
}

CommandTest::CommandTest() {
  std::string text;
  // A prime length, so that samples start at every place in the line.
  for (int i = 0; i < 30; ++i) text += "the quick brown fox jumps over a lazy dog.\n";
  folder_.write("text.txt", text);
  folder_.write(
      "tiny/config.json",
      R"({"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": 22, "n_positions": 12, "vocab_size": 256})");
}

std::string CommandTest::executable() { return "'" FSDP_EXECUTABLE "'"; }

Result CommandTest::fsdp(int ranks, const std::string& arguments, const std::string& prefix) const {
  return launch(ranks == kNoLauncher ? "" : fmt::format("{} {}", kLauncher, ranks), arguments, prefix);
}

Result CommandTest::launch(const std::string& launcher, const std::string& arguments, const std::string& prefix) const {
  const std::string command =
      fmt::format("cd '{}' && export FSDP_CACHE=cache && {} timeout -k 5 200 {} {} {} </dev/null >.output 2>.log",
                  folder_.path().string(), prefix, launcher, executable(), without_overridden(arguments));
  const int status = std::system(command.c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, file_contents(folder_ / ".output"),
          file_contents(folder_ / ".log")};
}

/// The mpirun of Open MPI 5.0.7 crashes if it is given a command for each rank, so a script chooses between them.
Result CommandTest::fsdp_on_unlike_ranks(const std::string& arguments, const SecondRank& second,
                                         const std::string& prefix) const {
  folder_.write(".by-rank",
                fmt::format(R"([ "$OMPI_COMM_WORLD_RANK" = 1 ] || exec "$@"; exec env {} {} {})", second.variables,
                            executable(), without_overridden(arguments + " " + second.arguments)));
  return launch(fmt::format("{} 2 sh .by-rank", kLauncher), arguments, prefix);
}

Result CommandTest::train(int ranks, const std::string& arguments) const { return fsdp(ranks, kTrain + arguments); }

nlohmann::json CommandTest::metrics(const Path& run) const {
  auto steps = nlohmann::json::array();
  for (const std::string& line : lines_of(file_contents(folder_ / run / "metrics.jsonl"))) {
    steps.push_back(nlohmann::json::parse(line));
  }
  return steps;
}

testing::AssertionResult logged(const Result& result, const std::vector<std::string_view>& parts) {
  for (const std::string_view part : parts) {
    if (result.log.find(part) == std::string::npos)
      return testing::AssertionFailure() << part << " is not in:\n" << result.log;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult succeeded(const Result& result) {
  if (result.status == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "status " << result.status << ":\n" << result.log;
}

testing::AssertionResult failed_once(const Result& result, const std::vector<std::string_view>& parts) {
  std::vector<std::string> errors = lines_of(result.log);
  std::erase_if(errors, [](const std::string& line) { return line.find("] error: ") == std::string::npos; });
  const auto said = [&](std::string_view part) { return errors[0].find(part) != std::string::npos; };
  if (result.status == 1 && errors.size() == 1 && std::ranges::all_of(parts, said)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "status " << result.status << ":\n" << result.log;
}

}  // namespace fsdp::test
