// fsdp download, and the bar that any command shows on a terminal while it downloads.
#include "cli/download.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "cli/check.h"
#include "cli/commands.h"
#include "fsdp/models.h"

namespace fsdp::cli {

bool ProgressBar::can_be_shown() {
  const char* terminal = std::getenv("TERM");
  return isatty(STDERR_FILENO) != 0 && (terminal == nullptr || std::string_view(terminal) != "dumb");
}

void ProgressBar::draw(const DownloadProgress& progress) {
  constexpr int64_t kCells = 24;
  if (progress.bytes == progress.total_bytes) return erase();
  winsize window{};
  const size_t columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0 ? window.ws_col : 80;
  const std::string line =
      fmt::format("{:3}% [{:<{}}] {}", 100 * progress.bytes / progress.total_bytes,
                  std::string(kCells * progress.bytes / progress.total_bytes, '#'), kCells, progress.summary);
  std::fprintf(stderr, "\r%s\033[K", line.substr(0, columns - 1).c_str());  // A line that wraps cannot be redrawn.
  shown_ = true;
}

void ProgressBar::erase() {
  if (shown_.exchange(false)) std::fputs("\r\033[K", stderr);
}

void run(const DownloadCommand& command, Console& console) {
  Job job = console.process.connect({.device = DeviceChoice::kCpu, .summary = "download " + command.model});
  console.print(models::download(job, command.model, {.check = models::require_supported}).string() + "\n");
}

}  // namespace fsdp::cli
