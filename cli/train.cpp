// fsdp train. With --resume, an option that is not given stays as it was.
#include <csignal>
#include <iterator>
#include <sstream>

#include "cli/check.h"
#include "cli/commands.h"

namespace fsdp::cli {
namespace {

bool has_value(const Arguments& options, const std::string& name, const std::string& value) {
  const auto found = options.find(name);
  return found != options.end() && found->second == std::vector{value};
}

/// Copies those of `names` that the run's settings have, spelt as options.
void inherit_settings(Arguments& options, const SavedRun& run, std::initializer_list<const char*> names) {
  for (const std::string name : names) {
    const auto found = run.settings.find(name);
    if (found == run.settings.end()) continue;
    std::istringstream words(found->second);
    options["--" + name].assign(std::istream_iterator<std::string>(words), {});
  }
}

/// A folder without a record has only the values in its checkpoint, some of which are descriptions: "sgd with
/// momentum", "the model's" and "32x32".
Arguments arguments_in_checkpoint(const SavedRun& run, std::optional<int64_t> global_batch) {
  Arguments options;
  inherit_settings(
      options, run,
      {"steps", "seed", "no-shuffle", "val-fraction", "seq-len", "dropout", "optimizer", "image-size", "global-batch"});
  if (options.contains("--optimizer")) options["--optimizer"].resize(1);
  if (options["--dropout"].size() != 1) options.erase("--dropout");
  if (const auto size = options.extract("--image-size"); size && !size.mapped().empty()) {
    const std::string& both = size.mapped().front();
    const std::string side = both.substr(0, both.find('x'));
    if (both == fmt::format("{0}x{0}", side)) options["--image-size"] = {side};
  }
  // A count of steps of another size would be another length.
  if (global_batch && !has_value(options, "--global-batch", std::to_string(*global_batch))) options.erase("--steps");
  return options;
}

TrainCommand as_resumed(const TrainCommand& command, int ranks) {
  const std::optional<SavedRun> run = read_saved_run(command.options.out);
  if (!run) return command;
  Arguments options = run->arguments ? *run->arguments : arguments_in_checkpoint(*run, command.options.global_batch);
  // A default may depend on the job or change with a release, so the values that took effect are inherited too. A run
  // that has saved nothing may start again on another model, though, which its defaults must then follow.
  if (run->has_saved) {
    inherit_settings(options, *run,
                     {"lr", "min-lr", "warmup", "schedule", "betas", "momentum", "weight-decay", "clip", "global-batch",
                      "keep", "random-crop", "random-flip"});
  }
  if (ranks != run->ranks) options.erase("--shard-size");  // It has to divide the number of ranks.
  // These would be refused for having no effect.
  if (!has_value(options, "--optimizer", "muon"))
    options.erase(has_value(options, "--optimizer", "sgd") ? "--betas" : "--momentum");
  if (has_value(options, "--schedule", "constant")) options.erase("--min-lr");
  if (!has_value(options, "--schedule", "wsd")) options.erase("--cooldown");
  TrainCommand resumed = parse_train(command.words, options, run->origin);
  const std::filesystem::path start = resumed.inputs.model;
  require(!command.inputs.model.empty() || !start.is_absolute() || exists(start),
          "the run started from {}, which is gone. Give --model with that folder's new place", start.string());
  return resumed;
}

/// Returns what the next job is to inherit. Its paths are absolute, so that the run resumes from any working folder.
Arguments to_inherit(Arguments options) {
  for (const char* name : {"--out", "--resume", "--overwrite", "--stop-after", "--trace"}) options.erase(name);
  for (auto& [name, values] : options) {
    if (name != "--data" && name != "--val-data" && name != "--offload-dir" && name != "--chat-template") continue;
    if (name == "--chat-template" && values.front() == "chatml") continue;
    for (std::string& value : values) value = std::filesystem::absolute(value);
  }
  return options;
}

}  // namespace

void run(const TrainCommand& command, Console& console) {
  std::signal(SIGPIPE, SIG_IGN);  // The run outlives whatever reads its log.
  TrainCommand train = command.options.resume ? as_resumed(command, console.process.size()) : command;
  require(!train.inputs.model.empty() && !train.inputs.data.empty(),
          "{} has no record of a run, so --resume needs --model and --data. Give them, or check --out",
          train.options.out.string());
  train.options.arguments = to_inherit(train.options.arguments);

  Job job = console.process.connect(train.job);
  const TrainResult result = Trainer(job, train.inputs, train.options).run();
  // SIGUSR1 asks for just this stop, so it is a success. The other signals get the status that a shell would show.
  if (result.signal != 0 && result.signal != SIGUSR1) console.status = 128 + result.signal;
}

}  // namespace fsdp::cli
