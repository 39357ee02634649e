// What the command line says. docs/commands.md and --help explain each option.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "data/data_format.h"
#include "platform/platform.h"
#include "sharding/optimizer.h"
#include "sharding/weights_writer.h"
#include "trainer/schedule.h"

namespace fsdp::trainer {

/// For every command that runs on ranks.
struct JobOptions {
  DeviceChoice device = DeviceChoice::kAuto;
  std::optional<int> threads;
  double timeout_seconds = 600;
  bool deterministic = false;
  std::string summary;  // Of the options that must be the same on every rank.
};

/// For an image model.
struct ImageOptions {
  std::optional<int64_t> size;
  bool random_crop = false;
  bool random_flip = false;

  bool any() const { return size || random_crop || random_flip; }
};

/// The default rate and warm-up depend on the model, so choose_schedule settles them.
struct ScheduleOptions {
  Schedule::Kind kind = Schedule::Kind::kCosine;
  std::optional<double> lr;
  double min_lr = 0;
  std::optional<int64_t> warmup_steps;
};

/// For train, plan and bench.
struct StepOptions {
  /// The dtype that the run gathers and computes in. A command first settles `param_dtype` with choose_param_dtype.
  DType compute_dtype() const { return param_dtype.value(); }

  std::optional<int64_t> global_batch, micro_batch, seq_len;
  UpdateRule rule;
  ScheduleOptions schedule;
  float clip = 1;
  uint64_t seed = 0;
  bool no_shuffle = false;
  std::optional<float> dropout;
  std::optional<DType> param_dtype;
  DType reduce_dtype = DType::kFloat32;
  std::vector<std::string> freeze;
  int shard_size = 0;
  // What is left out here, like the micro-batch, is for the planner to choose.
  std::optional<bool> reshard, recompute;
  std::optional<int> prefetch;
  std::optional<Offload> offload;
  std::string offload_folder;
  int64_t memory_budget = 0;  // 0 is none.
  std::string trace;
  ImageOptions images;
};

/// The values of options by name, such as {"--lr", {"0.1"}}. A flag has "true" or "false".
using OptionValues = std::map<std::string, std::vector<std::string>>;

struct TrainOptions {
  JobOptions job;
  StepOptions step;
  std::string model, out;
  std::vector<std::string> data, val_data;
  std::optional<data::DataFormat> format;
  double val_fraction = 0;
  std::optional<int64_t> steps;
  double epochs = 1;
  int64_t eval_every = 0;
  int64_t save_every = 0;
  std::optional<double> save_interval_seconds;  // 0 is off.
  std::optional<int64_t> keep, stop_after;
  bool resume = false;
  bool overwrite = false;
  ExportOptions exported;
  std::vector<std::string> arguments;  // What these options were parsed from.
  OptionValues given;                  // On the command line, in a file, or by the run that is resumed.
};

struct PlanOptions {
  TrainOptions train;
  std::optional<int> ranks;
  int hosts = 1;
  int64_t gpu_bytes = 0;  // 0 is not given.
  std::optional<double> teraflops;
  int64_t link_rate = 0;  // 0 is not given.
  bool json = false;
};

struct ExportCommandOptions {
  std::string checkpoint, out;
  ExportOptions exported;
};

struct InspectOptions {
  std::string checkpoint;
};

struct EvalOptions {
  JobOptions job;
  std::string model;
  std::vector<std::string> data;
  std::optional<data::DataFormat> format;
  std::optional<int64_t> micro_batch, seq_len;
  std::optional<DType> param_dtype;
  ImageOptions images;
  bool json = false;
};

struct GenerateOptions {
  JobOptions job;
  std::string model, prompt;
  std::optional<DType> param_dtype;
  int64_t tokens = 256;
  double temperature = 0.8;
  uint64_t seed = 0;
};

struct TokenizeOptions {
  JobOptions job;
  std::string model;
  std::vector<std::string> data;
  std::optional<data::DataFormat> format;
  bool json = false;
};

struct BenchOptions {
  JobOptions job;
  StepOptions step;
  std::string workload;
  std::string model;  // If it is empty, the workload has its own.
  int64_t steps = 10;
  bool json = false;
};

struct SelftestOptions {
  JobOptions job;
  std::optional<int64_t> rows;
  int repeats = 10;
};

/// Help or the version: text to print, and nothing to run.
struct Printout {
  std::string text;
};

using Command = std::variant<Printout, TrainOptions, PlanOptions, EvalOptions, GenerateOptions, ExportCommandOptions,
                             InspectOptions, TokenizeOptions, BenchOptions, SelftestOptions>;

std::vector<std::string_view> command_names();

/// The arguments follow the program's name. Throws Error if they are wrong.
Command parse_command_line(const std::vector<std::string>& arguments);

/// Parses the arguments after "train". Options that they leave out come from `inherited`, which errors call `origin`.
TrainOptions parse_train_options(const std::vector<std::string>& arguments, const OptionValues& inherited,
                                 const std::string& origin);

}  // namespace fsdp::trainer
