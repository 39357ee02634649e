#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <new>

#include "runtime/check.h"
#include "trainer/commands/commands.h"
#include "trainer/commands/signals.h"

namespace fsdp::trainer {

void print(const MpiJob& job, std::string_view text) {
  if (job.topology().rank != 0) return;
  const bool written = std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0;
  require(written, "cannot write to standard output. Check the file or pipe that it goes to");
}

namespace {

void run(const Printout& printout, MpiJob& job) { print(job, printout.text); }

std::string describe(const Outcome& outcome, const std::exception_ptr& failure) {
  constexpr std::string_view kLessMemory =
      "More ranks leave each less of the parameters, and a lower --micro-batch or --seq-len less of the activations. "
      "Another process may hold memory too, which on a GPU nvidia-smi shows. For training, fsdp plan says what "
      "settings need, and --memory-budget chooses smaller ones";
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const OutOfMemory&) {
    return fmt::format("{}. {}", outcome.message, kLessMemory);
  } catch (const std::bad_alloc&) {
    return fmt::format("out of host memory. {}", kLessMemory);
  } catch (const std::exception&) {
    return outcome.message;
  }
  return outcome.message;
}

/// A file that is opened takes the lowest free descriptor, so in place of a closed stream it would get the log. The
/// stand-ins are read-only: writing a result to one is still an error.
void fill_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

/// Files are mapped, so one that shrinks is met with this signal.
void report_bus_error(int /*signal*/) {
  constexpr std::string_view kMessage =
      "error: a data file shrank, or its disk failed, during the run. Leave it as it is while fsdp reads it\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(EXIT_FAILURE);
}

/// However many ranks fail, one prints its error and all return a failure.
int run_job(const std::vector<std::string>& arguments) {
  MpiJob job;
  std::signal(SIGBUS, report_bus_error);  // After MPI has installed its own handlers.
  std::exception_ptr failure;
  try {
    std::visit([&](const auto& options) { run(options, job); }, parse_command_line(arguments));
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  const Outcome outcome = job.conclude(failure);
  if (outcome.report) Logger::standard_error(job.topology().rank).error(describe(outcome, failure));
  if (outcome.stuck) job.kill(EXIT_FAILURE);
  return outcome.failed ? EXIT_FAILURE : success_status();
}

}  // namespace
}  // namespace fsdp::trainer

int main(int argc, char** argv) {
  fsdp::trainer::fill_closed_streams();
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file sizes is then an error like a full disk, not a death.
  fsdp::trainer::stop_on_user_signal();
  try {
    return fsdp::trainer::run_job({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());  // MPI itself failed, so there is no rank to name.
    return EXIT_FAILURE;
  }
}
