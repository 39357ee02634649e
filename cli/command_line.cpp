// Each command's options and help.
#include <algorithm>
#include <array>

#include "cli/check.h"
#include "cli/commands.h"
#include "cli/option_parser.h"
#include "cli/step_options.h"
#include "fsdp/models.h"

namespace fsdp::cli {
namespace {

using Words = std::vector<std::string>;

constexpr const char* kTextHelp =
    "A file, folder or glob of text, records (JSON, CSV, Parquet) or tokens; may be repeated";
constexpr const char* kDataHelp =
    "A file, folder or glob of text, records (JSON, CSV, Parquet) or tokens, which may be repeated; or a folder of "
    "images";
constexpr const char* kCheckpointHelp = "A step-N folder, or a run's folder for its newest";

/// Adds those that follow the dtype.
void add_export_options(OptionParser& parser, ExportOptions& options) {
  parser.choice<Rounding>("--rounding", options.rounding,
                          {{"stochastic", Rounding::kStochastic}, {"nearest", Rounding::kNearest}},
                          "How exported weights are rounded to bf16 or fp16; nearest undoes much of a short tuning "
                          "(default: stochastic)");
  parser.size("--max-file-size", options.max_file_bytes,
              "Split the exported weights into indexed files past this size (default: 5GiB)");
}

/// Adds the options that every command on ranks has, and parses. False if the arguments ask for help.
bool parse_with_job_options(OptionParser& parser, const Words& words, ConnectOptions& options) {
  parser.section("Machine");
  parser.choice<DeviceChoice>(
      "--device", options.device,
      {{"auto", DeviceChoice::kAuto}, {"cpu", DeviceChoice::kCpu}, {"cuda", DeviceChoice::kCuda}},
      "Where to compute (default: auto)");
  parser.whole("--threads", options.threads, 1, 1024, "CPU threads of each rank (default: its share of the cores)");
  parser.flag("--deterministic", options.deterministic,
              "The same bits on any number of ranks, at equal --micro-batch. The CPU always is");
  parser.real("--timeout", options.timeout_seconds, {0, false, 1e9},
              "Seconds to wait for another rank before ending the job (default: 600)");
  if (!parser.parse(words)) return false;
  // Files may lie elsewhere on another rank. Their contents are compared instead.
  options.summary = parser.summary(
      {"--model", "--data", "--val-data", "--chat-template", "--out", "--offload-dir", "--threads", "--timeout"});
  return true;
}

void add_model_option(OptionParser& parser, std::string& model) {
  parser.text("--model", "NAME", model,
              fmt::format("A Hugging Face folder, a PEFT adapter's folder, the OWNER/NAME of a model on the Hub, or {}",
                          format_list(models::preset_names())));
}

void add_inference_dtype_option(OptionParser& parser, std::optional<DType>& dtype) {
  parser.choice<DType>("--param-dtype", dtype, kDTypes,
                       "The dtype to compute in (default: bf16 on a GPU, fp32 on the CPU)");
}

void add_data_options(OptionParser& parser, Inputs& inputs, const char* help) {
  parser.paths("--data", inputs.data, help);
  parser.choice<data::Format>("--format", inputs.format, {data::kFormats.begin(), data::kFormats.end()},
                              "How to read the data files (default: as their contents suggest)");
  parser.assignments("--columns", inputs.columns,
                     "The data's own names for the usual columns, such as prompt=question,completion=answer");
  parser.text("--chat-template", "FILE|chatml", inputs.chat_template,
              "A Jinja chat template for a model that has none, or in place of its own; the export gets it too");
}

/// False if the arguments ask for help.
bool parse_train_options(OptionParser& parser, const Words& words, TrainCommand& command,
                         const OptionParser::Names& needed) {
  Inputs& inputs = command.inputs;
  TrainOptions& options = command.options;
  parser.section("Input and output");
  add_model_option(parser, inputs.model);
  add_data_options(parser, inputs, kDataHelp);
  parser.real(
      "--dpo-beta", inputs.dpo_beta, {0, false, 1e9},
      "Records with chosen and rejected train by DPO; higher stays nearer to the starting model (default: 0.1)");
  parser.text("--out", "FOLDER", options.out,
              "The run's folder, which gets metrics.jsonl, tensorboard/, checkpoints/ and model/");
  parser.flag("--overwrite", options.overwrite, "Replace an earlier run in --out");
  parser.choice<DType>("--export-dtype", options.exported.dtype, kDTypes,
                       "The dtype of the exported weights (default: fp32)");
  add_export_options(parser, options.exported);
  parser.needs(needed);
  parser.section("Length and validation");
  parser.whole("--steps", options.steps, 1, kMaxSteps, "The run's length in optimizer steps");
  parser.real("--epochs", options.epochs, {0, false, 1e6},
              "The run's length in passes over the data, in place of --steps (default: 1)");
  parser.paths(
      "--val-data", inputs.val_data,
      "Data to validate on, given as --data is; may be repeated (default: the validation part of a folder of images)");
  parser.real("--val-fraction", inputs.val_fraction, kFraction,
              "The share of --data to validate on in place of --val-data, such as 0.1: random records, or the end of a "
              "text or of each class");
  parser.whole("--eval-every", options.eval_every, 0, kMaxSteps,
               "Validate every N steps, as well as before the first and after the last");
  parser.flag("--keep-best", options.keep_best,
              "Make the run's model that of the step with the lowest validation loss; without --eval-every, validate "
              "ten times");
  parser.rivals("--steps", "--epochs");
  parser.rivals("--val-data", "--val-fraction");
  parser.section("Checkpoints");
  parser.whole("--save-every", options.save_every, 0, kMaxSteps,
               "Save every N steps and at the end. SIGTERM, Ctrl-C and SIGUSR1 save and stop");
  parser.duration("--save-interval", options.save_interval,
                  "Save when this long has passed since the last save, or with 0 never by the clock (default: 30m)");
  parser.whole("--keep", options.keep, 0, kMaxSteps,
               "How many of the newest checkpoints to keep, or 0 for all (default: 2, or as before)");
  parser.whole("--stop-after", options.stop_after, 1, kMaxSteps, "Save and stop at this step");
  parser.flag(
      "--resume", options.resume,
      "Go on from the newest sound checkpoint in --out, if there is one. Options that are not given stay as they were");
  StepOptionReader step(parser, inputs, options, "16");
  if (!parse_with_job_options(parser, words, command.job)) return false;
  step.finish();
  require(!options.resume || !options.overwrite,
          "--resume and --overwrite contradict each other. Give one of them, or undo the one in --config as in "
          "--resume=false");
  return true;
}

Command parse_train_command(OptionParser& parser, const Words& words) {
  TrainCommand command{.words = words};
  parser.waives("--resume", {"--model", "--data"});
  const bool parsed = parse_train_options(parser, words, command, {"--model", "--data", "--out"});
  command.options.arguments = parser.given_values();
  return parsed ? Command(command) : Printout{parser.help()};
}

Command parse_plan(OptionParser& parser, const Words& words) {
  constexpr uint64_t kMaxRanks = uint64_t{1} << 20;
  PlanCommand command;
  PlanOptions& options = command.machines;
  std::optional<double> teraflops;
  int64_t link_rate = 0;
  parser.section("The job to plan (the options after these are train's; those for its output have no effect here)");
  parser.whole("--ranks", options.ranks, 1, kMaxRanks, "The ranks in the job (default: as this command was launched)");
  parser.whole("--hosts", options.hosts, 1, kMaxRanks, "The hosts that the ranks are spread over (default: 1)");
  parser.size(
      "--gpu-memory", options.gpu_memory,
      "Plan for GPUs with this much memory each, such as 40GiB (default: this machine's GPU, or an 80 GB H100)");
  parser.real("--compute-rate", teraflops, {1e-6, true, 1e6},
              "TFLOP/s of each rank in matmuls, for an estimate of the time");
  parser.size("--link-rate", link_rate,
              "What a rank can send in a second, such as 25GB: to other hosts, if there are any");
  parser.flag("--json", command.json, "Print one line of JSON");
  if (!parse_train_options(parser, words, command.train, {"--model"})) return Printout{parser.help()};
  if (teraflops) options.compute_rate = *teraflops * 1e12;
  if (link_rate > 0) options.link_rate = static_cast<double>(link_rate);
  return command;
}

Command parse_eval(OptionParser& parser, const Words& words) {
  EvalCommand command;
  Inputs& inputs = command.inputs;
  EvalOptions& options = command.options;
  add_model_option(parser, inputs.model);
  add_data_options(parser, inputs, kDataHelp);
  parser.whole("--seq-len", inputs.seq_len, 1, kMaxBatch,
               "Tokens in a sample (default: the longest record, or 1024 for a stream, within the model's context)");
  add_image_size_option(parser, inputs.images);
  parser.whole("--micro-batch", options.micro_batch, 1, kMaxBatch, "Samples in one forward pass on one rank");
  add_inference_dtype_option(parser, options.param_dtype);
  parser.flag("--json", command.json, "Print one line of JSON");
  parser.needs({"--model", "--data"});
  return parse_with_job_options(parser, words, command.job) ? Command(command) : Printout{parser.help()};
}

void add_chat_options(OptionParser& parser, ChatSetup& setup) {
  parser.text("--system", "TEXT", setup.system, "The system message of the chat");
  parser.text("--chat-template", "FILE|chatml", setup.chat_template,
              "A Jinja chat template for a model that has none, or in place of its own");
  parser.text("--chat-template-kwargs", "JSON", setup.variables,
              R"(More arguments for the chat template, such as '{"enable_thinking": false}')");
}

void add_generation_options(OptionParser& parser, GenerateOptions& options) {
  SamplingOptions& sampling = options.sampling;
  parser.whole("--tokens", options.tokens, 0, kMaxSteps,
               "How many tokens to add, unless the text ends first (default: 256, or 4096 for an answer in a chat)");
  add_inference_dtype_option(parser, options.param_dtype);
  parser.section("Sampling (by default as the model's generation_config.json says)");
  parser.real(
      "--temperature", sampling.temperature, kNotNegative,
      "Higher is more varied, and 0 takes the likeliest token (if the model does not say: 0.8, or 0 in a chat)");
  parser.whole("--top-k", sampling.top_k, 0, kMaxSteps, "Draw from this many of the likeliest tokens; 0 allows all");
  parser.real("--top-p", sampling.top_p, kNotNegative,
              "Draw from the fewest likeliest tokens that have this much probability");
  parser.real("--min-p", sampling.min_p, kNotNegative,
              "Draw from the tokens that are this share as likely as the likeliest");
  parser.real("--repetition-penalty", sampling.repetition_penalty, {0, false, 1e38},
              "Above 1, tokens that have occurred become less likely");
  parser.whole("--seed", options.seed, 0, kMaxSeed, "The seed for sampling (default: 0)");
}

Command parse_generate(OptionParser& parser, const Words& words) {
  GenerateCommand command;
  bool chat = false;
  ChatSetup setup;
  add_model_option(parser, command.model);
  parser.text("--prompt", "TEXT", command.prompt, "The text to continue, or with --chat the message to answer");
  parser.flag("--chat", chat, "Put the prompt through the model's chat template, and print only the answer");
  add_chat_options(parser, setup);
  add_generation_options(parser, command.options);
  parser.needs({"--model", "--prompt"});
  if (!parse_with_job_options(parser, words, command.job)) return Printout{parser.help()};
  for (const char* name : {"--system", "--chat-template", "--chat-template-kwargs"}) {
    require(chat || !parser.given(name), "{} is for a chat. Add --chat, or leave it out", name);
  }
  if (chat) command.chat = setup;
  return command;
}

Command parse_chat(OptionParser& parser, const Words& words) {
  ChatCommand command;
  add_model_option(parser, command.model);
  add_chat_options(parser, command.setup);
  add_generation_options(parser, command.options);
  parser.needs({"--model"});
  return parse_with_job_options(parser, words, command.job) ? Command(command) : Printout{parser.help()};
}

Command parse_export(OptionParser& parser, const Words& words) {
  ExportCommand command;
  ExportOptions options;
  using Types = std::pair<std::optional<DType>, GgufType>;  // These are for a folder and for a GGUF file.
  Types types{DType::kFloat32, GgufType::kFloat32};
  parser.text("checkpoint", "SOURCE", command.source,
              "A run's folder, finished or not, a step-N folder, a model or an adapter. For GGUF, also a model's name "
              "on the Hub");
  parser.text("out", "OUT", command.out, "A new or empty folder for the model, or a new file whose name ends in .gguf");
  parser.choice<Types>("--dtype", types,
                       {{"fp32", types},
                        {"bf16", {DType::kBFloat16, GgufType::kBFloat16}},
                        {"fp16", {DType::kFloat16, GgufType::kFloat16}},
                        {"q8_0", {std::nullopt, GgufType::kQ8}}},
                       "The dtype of the exported weights; q8_0 is for GGUF only (default: fp32)");
  add_export_options(parser, options);
  bool adapter = false;
  parser.flag("--adapter", adapter, "Write a LoRA run's adapter in PEFT's format, instead of merging it into its base");
  parser.needs({"checkpoint", "out"});
  if (!parser.parse(words)) return Printout{parser.help()};

  const bool gguf = command.out.ends_with(".gguf") || command.out.ends_with(".GGUF");
  if (adapter) {
    require(!gguf && types.first == DType::kFloat32 && !parser.given("--rounding") && !parser.given("--max-file-size"),
            "--adapter writes a folder with one file in fp32. Give a folder as OUT, and leave out the other options");
    command.options = ExportCommand::AdapterAlone();
  } else if (gguf) {
    if (parser.given("--max-file-size")) {
      throw Error("--max-file-size is for folders. Leave it out, and split the GGUF file with llama-gguf-split");
    }
    command.options =
        GgufOptions{types.second, parser.given("--rounding") ? std::optional(options.rounding) : std::nullopt};
  } else {
    if (!types.first) throw Error("--dtype q8_0 is for GGUF files. Give an OUT that ends in .gguf, or another dtype");
    options.dtype = *types.first;
    command.options = options;
  }
  return command;
}

Command parse_download(OptionParser& parser, const Words& words) {
  DownloadCommand command;
  parser.text("model", "OWNER/NAME", command.model, "A model on the Hugging Face Hub");
  parser.needs({"model"});
  return parser.parse(words) ? Command(command) : Printout{parser.help()};
}

Command parse_inspect(OptionParser& parser, const Words& words) {
  InspectCommand command;
  parser.text("checkpoint", "FOLDER", command.checkpoint, kCheckpointHelp);
  parser.needs({"checkpoint"});
  return parser.parse(words) ? Command(command) : Printout{parser.help()};
}

Command parse_tokenize(OptionParser& parser, const Words& words) {
  TokenizeCommand command;
  Inputs& inputs = command.inputs;
  add_model_option(parser, inputs.model);
  add_data_options(parser, inputs, kTextHelp);
  parser.flag("--json", command.json, "Print the ids, and the labels of records, as JSON Lines");
  parser.flag("--show", command.show, "Print the first samples as text, with their targets marked");
  parser.rivals("--json", "--show");
  parser.needs({"--model", "--data"});
  return parse_with_job_options(parser, words, command.job) ? Command(command) : Printout{parser.help()};
}

Command parse_bench(OptionParser& parser, const Words& words) {
  BenchCommand command;
  TrainOptions& options = command.options;
  parser.text("workload", "NAME", command.workload, format_list(workload_names()));
  parser.text("--model", "NAME", command.inputs.model,
              "A language model to time in place of the workload's own, with random weights");
  parser.whole("--steps", options.steps, 1, kMaxSteps, "Steps to time, after two to warm up (default: 10)");
  parser.flag("--json", command.json, "Print one line of JSON");
  parser.needs({"workload"});
  StepOptionReader step(parser, command.inputs, options, "the workload's");
  if (!parse_with_job_options(parser, words, command.job)) return Printout{parser.help()};
  step.finish();
  return command;
}

Command parse_selftest(OptionParser& parser, const Words& words) {
  SelftestCommand command;
  parser.whole("--rows", command.rows, 1, 65536,
               "Tokens in each check's batch (default: 8192 on a GPU, 512 on the CPU)");
  parser.whole("--repeats", command.repeats, 1, 10000, "Runs of each operation to time (default: 10)");
  return parse_with_job_options(parser, words, command.job) ? Command(command) : Printout{parser.help()};
}

struct CommandInfo {
  std::string_view name;
  const char* summary;
  const char* example;
  Command (*parse)(OptionParser&, const Words&);
};

constexpr std::array<CommandInfo, 11> kCommands{{
    {"train", "Train a language model or an image classifier, fully sharded over the ranks",
     "mpirun -np 2 fsdp train --model gpt-nano --data input.txt --out run", parse_train_command},
    {"plan", "Say what memory and traffic train would take on any number of ranks, without running it",
     "fsdp plan --model gpt2 --ranks 8 --device cuda --global-batch 512", parse_plan},
    {"eval", "Measure a model's loss, and its perplexity or accuracy", "fsdp eval --model run/model --data valid.txt",
     parse_eval},
    {"generate", "Continue a text with a model, or answer one message",
     "fsdp generate --model run/model --prompt 'Once upon'", parse_generate},
    {"chat", "Talk with a model in the terminal", "fsdp chat --model run/model", parse_chat},
    {"export", "Turn a run or a checkpoint into a Hugging Face folder or a GGUF file",
     "fsdp export run/checkpoints/step-100 model --dtype bf16", parse_export},
    {"download", "Bring a model's newest commit into the Hugging Face cache, and print its folder",
     "fsdp download HuggingFaceTB/SmolLM2-135M-Instruct", parse_download},
    {"inspect", "List a checkpoint, and verify its checksums", "fsdp inspect run/checkpoints/step-100", parse_inspect},
    {"tokenize", "Count or show the tokens that a model gets from data, and cache them",
     "fsdp tokenize --model gpt-nano --data chats.jsonl", parse_tokenize},
    {"bench", "Time training steps on random data", "mpirun -np 2 fsdp bench gpt-mini", parse_bench},
    {"selftest", "Check each kernel and collective against the CPU, and time it",
     "mpirun -np 2 fsdp selftest --device cuda", parse_selftest},
}};

std::string overview() {
  std::string text =
      "Fully sharded data-parallel training.\n\nUsage: [mpirun -np N] fsdp COMMAND [OPTIONS]\n\nCommands:\n";
  for (const CommandInfo& command : kCommands) text += fmt::format("  {:<10}{}\n", command.name, command.summary);
  return text + fmt::format(
                    "\nWithout mpirun, a command runs as one rank. fsdp COMMAND --help lists its options.\n\n"
                    "Example:\n  {}\n",
                    kCommands.front().example);
}

}  // namespace

std::vector<std::string_view> command_names() {
  std::vector<std::string_view> names(kCommands.size());
  std::ranges::transform(kCommands, names.begin(), &CommandInfo::name);
  return names;
}

TrainCommand parse_train(const Words& words, const Arguments& inherited, const std::string& origin) {
  OptionParser parser("train", "", "");
  parser.inherit(inherited, origin);
  return std::get<TrainCommand>(parse_train_command(parser, words));
}

Command parse_command_line(const Words& words) {
  require(!words.empty(), "a command is needed: {}. See fsdp --help", format_list(command_names()));
  const std::string& name = words.front();
  if (name == "help" && words.size() > 1) return parse_command_line({words[1], "--help"});
  if (name == "--help" || name == "-h" || name == "help") return Printout{overview()};
  if (name == "--version") return Printout{fmt::format("fsdp {}\n", fsdp_version())};

  const auto* command = std::ranges::find(kCommands, name, &CommandInfo::name);
  if (command == kCommands.end()) {
    fail("there is no command {}. Start with {}, or see fsdp --help", quote(name), format_list(command_names()));
  }
  OptionParser parser(name, command->summary, command->example);
  return command->parse(parser, {words.begin() + 1, words.end()});
}

}  // namespace fsdp::cli
