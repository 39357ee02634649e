#include <fcntl.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "cli/check.h"
#include "cli/commands.h"
#include "cli/download.h"

namespace fsdp::cli {

void Console::print(std::string_view text) const {
  if (process.rank() != 0) return;
  const bool written = std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0;
  require(written, "cannot write to standard output. Check the file or pipe that it goes to");
}

namespace {

constexpr std::string_view kLessMemory =
    "More ranks leave each less of the parameters, and a lower --micro-batch or --seq-len less of the activations. "
    "Another process may hold memory too, which on a GPU nvidia-smi shows. For training, fsdp plan says what "
    "settings need, and --memory-budget chooses smaller ones";

void run(const Printout& printout, Console& console) { console.print(printout.text); }

/// Plain, time-stamped lines read the same in a terminal and in a file.
LogSink log_to_standard_error(ProgressBar& bar) {
  auto logger = std::make_shared<spdlog::logger>("fsdp", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern("%H:%M:%S %v");
  return [logger, &bar](const std::string& line) {
    bar.erase();
    logger->log(spdlog::level::info, line);
  };
}

/// A file that is opened takes the lowest free descriptor, so in place of a closed stream it would get the log. The
/// stand-ins are read-only: writing a result to one is still an error.
void fill_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

/// A scheduler may send SIGUSR1 at any time. It waits until the trainer can save and stop.
void defer_user_signal() {
  sigset_t signals{};
  sigemptyset(&signals);
  sigaddset(&signals, SIGUSR1);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

/// UCX, which Open MPI may link, takes SIGHUP as it loads, and so undoes nohup. This runs before any library starts.
bool started_under_nohup = false;
void note_nohup(int /*argc*/, char** /*argv*/, char** /*environment*/) {
  struct sigaction action {};
  started_under_nohup = sigaction(SIGHUP, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}
[[gnu::used, gnu::section(".preinit_array")]] constexpr auto* kBeforeLibraries = note_nohup;

/// Files are mapped, so one that shrinks is met with this signal.
void report_bus_error(int /*signal*/) {
  constexpr std::string_view kMessage =
      "error: a data file shrank, or its disk failed, during the run. Leave it as it is while fsdp reads it\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(EXIT_FAILURE);
}

/// However many ranks fail, one prints its error and all return a failure.
int run_on_this_rank(const std::vector<std::string>& words) {
  ProgressBar bar;
  const LogSink log = log_to_standard_error(bar);
  Process process(log, ProgressBar::can_be_shown() ? std::bind_front(&ProgressBar::draw, &bar) : DownloadListener());
  std::signal(SIGBUS, report_bus_error);  // MPI has installed its own handlers by now.
  if (started_under_nohup) std::signal(SIGHUP, SIG_IGN);
  Console console{process, log};
  std::exception_ptr failure;
  try {
    std::visit([&](const auto& command) { run(command, console); }, parse_command_line(words));
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  const Process::Outcome outcome = process.conclude(failure, kLessMemory);
  if (outcome.stuck) process.kill(EXIT_FAILURE);
  return outcome.failed ? EXIT_FAILURE : console.status;
}

}  // namespace
}  // namespace fsdp::cli

int main(int argc, char** argv) {
  fsdp::cli::fill_closed_streams();
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file sizes is then an error like a full disk, not a death.
  fsdp::cli::defer_user_signal();
  try {
    return fsdp::cli::run_on_this_rank({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());  // MPI itself failed, so there is no rank to name.
    return EXIT_FAILURE;
  }
}
