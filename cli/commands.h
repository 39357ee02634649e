// The commands, as the command line gives them. docs/commands.md and --help explain each option.
#pragma once

#include <variant>

#include "fsdp/tools.h"

namespace fsdp::cli {

/// Help or the version: text to print, and nothing to run.
struct Printout {
  std::string text;
};

struct TrainCommand {
  ConnectOptions job;
  Inputs inputs;
  TrainOptions options;  // Its arguments are those on the command line, in a file, or of the run that is resumed.
  std::vector<std::string> words;  // What the command was parsed from.
};

struct PlanCommand {
  TrainCommand train;
  PlanOptions machines;
  bool json = false;
};

struct EvalCommand {
  ConnectOptions job;
  Inputs inputs;
  EvalOptions options;
  bool json = false;
};

struct GenerateCommand {
  ConnectOptions job;
  std::string model, prompt;
  GenerateOptions options;
  std::optional<ChatSetup> chat;  // With this, the prompt is a message to answer.
};

struct ChatCommand {
  ConnectOptions job;
  std::string model;
  GenerateOptions options;
  ChatSetup setup;
};

struct ExportCommand {
  struct AdapterAlone {};

  std::string source, out;
  std::variant<ExportOptions, GgufOptions, AdapterAlone> options;
};

struct DownloadCommand {
  std::string model;
};

struct InspectCommand {
  std::string checkpoint;
};

struct TokenizeCommand {
  ConnectOptions job;
  Inputs inputs;
  bool json = false;
  bool show = false;
};

struct BenchCommand {
  ConnectOptions job;
  std::string workload;
  Inputs inputs;
  TrainOptions options;
  bool json = false;
};

struct SelftestCommand {
  ConnectOptions job;
  std::optional<int64_t> rows;
  int repeats = 10;
};

using Command =
    std::variant<Printout, TrainCommand, PlanCommand, EvalCommand, GenerateCommand, ChatCommand, ExportCommand,
                 DownloadCommand, InspectCommand, TokenizeCommand, BenchCommand, SelftestCommand>;

std::vector<std::string_view> command_names();

/// The words follow the program's name. Throws Error if they are wrong.
Command parse_command_line(const std::vector<std::string>& words);

/// Parses the words after "train". Options that they leave out come from `inherited`, which errors call `origin`.
TrainCommand parse_train(const std::vector<std::string>& words, const Arguments& inherited, const std::string& origin);

/// What a command runs in. Every rank runs the command.
struct Console {
  /// Writes a result to standard output, on rank 0.
  void print(std::string_view text) const;

  Process& process;
  LogSink log;  // It writes to standard error.
  /// The exit status, unless the command fails.
  int status = 0;
};

void run(const TrainCommand& command, Console& console);
void run(const PlanCommand& command, Console& console);
void run(const EvalCommand& command, Console& console);
void run(const GenerateCommand& command, Console& console);
void run(const ChatCommand& command, Console& console);
void run(const ExportCommand& command, Console& console);
void run(const DownloadCommand& command, Console& console);
void run(const InspectCommand& command, Console& console);
void run(const TokenizeCommand& command, Console& console);
void run(const BenchCommand& command, Console& console);
void run(const SelftestCommand& command, Console& console);

}  // namespace fsdp::cli
