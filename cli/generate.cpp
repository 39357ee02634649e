// fsdp generate and fsdp chat.
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "cli/check.h"
#include "cli/commands.h"

namespace fsdp::cli {
namespace {

/// mpirun gives each rank a terminal for its output, wherever that goes in the end, so under it nothing is known.
bool prints_to_terminal() { return isatty(STDOUT_FILENO) == 1 && std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr; }

/// Prints a model's text. A terminal is spared the control characters, which it would take for commands.
TextSink print_text(const Console& console) {
  return [&console, terminal = prints_to_terminal()](std::string_view bytes) {
    std::string text(bytes);
    if (terminal) std::erase_if(text, [](unsigned char c) { return c < ' ' && c != '\n' && c != '\t'; });
    console.print(text);
  };
}

/// Reads standard input on rank 0, and gives every rank its lines.
class SharedInput {
 public:
  explicit SharedInput(Job& job) : job_(job) {}

  /// Returns nothing at the end of the input.
  std::optional<std::string> next_line() {
    // The ranks meet several times a second, so that however long a person thinks, none waits past the job's timeout.
    while (job_.any_rank(job_.rank() == 0 && !line_is_ready())) {
    }
    if (job_.any_rank(job_.rank() == 0 && pending_.empty())) return std::nullopt;
    const size_t length = pending_.find('\n');
    std::vector<double> bytes(pending_.begin(),
                              pending_.begin() + static_cast<ptrdiff_t>(job_.rank() == 0 ? length : 0));
    pending_.erase(0, length + 1);
    bytes.resize(static_cast<size_t>(job_.all_reduce(static_cast<double>(bytes.size()))));
    job_.all_reduce(bytes);
    std::string line(bytes.begin(), bytes.end());
    if (line.ends_with('\r')) line.pop_back();
    return line;
  }

 private:
  /// Waits a moment for input, and returns whether a whole line or the end has come.
  bool line_is_ready() {
    constexpr int kWaitMs = 100;
    constexpr size_t kMaxLineBytes = size_t{16} << 20;
    if (ended_ || pending_.find('\n') != std::string::npos) return true;
    require(pending_.size() <= kMaxLineBytes, "a line of the input is longer than 16 MiB. Give one message to a line");
    pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
    if (poll(&input, 1, kWaitMs) <= 0) return false;
    std::array<char, 65536> block{};
    const ssize_t count = read(STDIN_FILENO, block.data(), block.size());
    require(count >= 0, "cannot read standard input: {}. Check where it comes from", std::strerror(errno));
    pending_.append(block.data(), count);
    ended_ = count == 0;
    if (ended_ && !pending_.empty()) pending_ += '\n';
    return false;
  }

  Job& job_;
  std::string pending_;
  bool ended_ = false;
};

/// A line that ends in a backslash goes on in the next.
std::optional<std::string> next_message(SharedInput& input) {
  std::optional<std::string> message = input.next_line();
  while (message && message->ends_with('\\')) {
    const std::optional<std::string> more = input.next_line();
    if (!more) break;
    message->back() = '\n';
    *message += *more;
  }
  return message;
}

}  // namespace

void run(const GenerateCommand& command, Console& console) {
  Job job = console.process.connect(command.job);
  if (command.chat) {
    Chat(job, command.model, *command.chat, command.options).answer(command.prompt, print_text(console));
  } else {
    generate(job, command.model, command.prompt, print_text(console), command.options);
  }
  console.print("\n");
}

void run(const ChatCommand& command, Console& console) {
  Job job = console.process.connect(command.job);
  Chat chat(job, command.model, command.setup, command.options);
  // Standard output has the answers alone, so a prompt does no harm where it only may be a terminal.
  const auto say = [&](const char* text) {
    if (job.rank() == 0 && isatty(STDOUT_FILENO) == 1) std::fputs(text, stderr);
  };
  constexpr const char* kHelp =
      "Type a message. A \\ at the end of a line continues it, /clear starts again, and /exit or Ctrl-D leaves.\n";
  say(kHelp);
  SharedInput input(job);
  while (true) {
    say("\n> ");
    const std::optional<std::string> message = next_message(input);
    if (!message) return;
    const std::string word = message->substr(0, message->find_last_not_of(" \t") + 1);
    if (word == "/exit") return;
    if (word == "/clear") chat.clear();
    if (word == "/help") say(kHelp);
    if (word.empty() || word == "/clear" || word == "/help") continue;
    try {
      chat.answer(*message, print_text(console));
      console.print("\n");
    } catch (const BadMessage& error) {
      // A person can try again, but a script's answers would no longer match its questions.
      if (!job.any_rank(prints_to_terminal())) throw;
      say(error.what());
    }
  }
}

}  // namespace fsdp::cli
