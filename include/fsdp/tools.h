// What the fsdp command does beside training: it evaluates and samples models, reads runs, and measures machines.
// The functions that take a Job are collective, and need one that has no model yet.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fsdp/core/selftest.h"
#include "fsdp/generate.h"
#include "fsdp/process.h"
#include "fsdp/trainer.h"

namespace fsdp {

// Models and data.

struct EvalOptions {
  std::optional<int64_t> micro_batch{};
  /// By default this is bf16 on a GPU that has it, and otherwise fp32.
  std::optional<DType> param_dtype{};
};

/// Scores every target of `inputs.data`. The inputs have no validation data, dropout or augmentation.
Evaluation evaluate(Job& job, const Inputs& inputs, const EvalOptions& options = {});

/// The tokens that a model gets from some data: one stream, or records.
class TokenizedData {
 public:
  /// Tokenizes `inputs.data` for `inputs.model`, through the cache that training uses.
  TokenizedData(Job& job, const Inputs& inputs);

  /// Returns nothing for a stream.
  std::optional<int64_t> records() const;
  /// If so, each pair is two records: that of the chosen answer, and then that of the rejected one.
  bool has_preferences() const;
  /// These read a stream.
  int64_t stream_size() const;
  std::vector<int32_t> read_stream(int64_t first, int64_t count) const;

  struct Record {
    std::vector<int32_t> input_ids;
    std::vector<int32_t> labels;  // A token that is no target has kIgnoreTarget.
  };
  Record read_record(int64_t index) const;

  /// Returns a token's bytes, which need not be whole characters. There are none if the tokenizer lacks that id. Data
  /// that is tokenized already needs no tokenizer until this is called, so it throws if the model's is unsupported.
  std::string decode(int32_t token) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

// Runs and checkpoints. One process calls these, with no job.

/// What a folder says of the run that it holds.
struct SavedRun {
  /// Where this was read, for messages.
  std::string origin;
  /// The run's TrainOptions::arguments and its ranks. They are absent if the folder has checkpoints but no record.
  std::optional<Arguments> arguments;
  int ranks = 0;
  /// The values that took effect, given or not, under their options' names: {"lr", "0.001"}.
  std::map<std::string, std::string> settings;
  /// True if the run has committed a checkpoint or a model.
  bool has_saved = false;
};

std::optional<SavedRun> read_saved_run(const std::filesystem::path& out);

/// Writes a Hugging Face folder into `out`, which is new or empty. `source` is a run, a checkpoint, a model or an
/// adapter. Adapters are merged into their base.
void export_model(const std::filesystem::path& source, const std::filesystem::path& out,
                  const ExportOptions& options = {}, const LogSink& log = {});

/// Likewise writes the adapter of a LoRA run or checkpoint by itself, in PEFT's format.
void export_adapter(const std::filesystem::path& source, const std::filesystem::path& out, const LogSink& log = {});

/// The type of a GGUF file's matrices. The last is Q8_0, which has an int8 for each weight and a scale for each 32.
enum class GgufType : uint8_t { kFloat32, kBFloat16, kFloat16, kQ8 };

struct GgufOptions {
  GgufType type = GgufType::kFloat32;
  /// By default bf16 and fp16 are rounded stochastically. Q8_0 is always rounded to the nearest.
  std::optional<Rounding> rounding{};
};

/// Writes a language model as a new GGUF file for llama.cpp, with its tokenizer and its chat template. `source` may
/// also name a model on the Hugging Face Hub. Refuses what llama.cpp would compute otherwise than transformers.
void export_gguf(const std::filesystem::path& source, const std::filesystem::path& out, const GgufOptions& options = {},
                 const LogSink& log = {});

struct CheckpointContents {
  struct Array {
    std::vector<std::string> names;  // A tied parameter has several.
    DType dtype;
    Shape shape;
  };
  struct Part {
    std::string name;
    int64_t bytes;
    std::optional<std::string> damage;
  };

  std::filesystem::path folder;
  int64_t step = 0;
  int version = 0;
  std::vector<Array> model, optimizer;
  /// These parameters are the base of adapters. The checkpoint has only a fingerprint of each.
  std::vector<Array> base;
  /// The trainer's own state, which is left empty if a part is damaged.
  std::map<std::string, std::string> extra;
  std::vector<Part> parts;
};

/// Lists a checkpoint, or a run's newest, and verifies every byte of it.
CheckpointContents inspect_checkpoint(const std::filesystem::path& folder);

// Machines.

std::vector<std::string_view> workload_names();

struct BenchResult {
  double items_per_second() const { return items_per_step / step_ms * 1e3; }
  /// The share of a step that its matmuls would take at the machine's best rate.
  double matmul_share() const { return flops / peak_flop_rate / step_ms * 1e3; }

  std::string device;  // Rank 0's.
  int threads = 0;
  int64_t steps = 0;
  int64_t global_batch = 0, micro_batch = 0;
  std::string item_noun;      // What the workload counts, in the plural.
  double items_per_step = 0;  // Padding does not count.
  double step_ms = 0;         // The median of the timed steps.
  StepMetrics last;
  int64_t activation_bytes = 0;

  /// These come from a few more steps, which are profiled.
  StepTime time;
  double flops = 0;
  std::vector<std::string> profile;  // The same in words, with the traffic and the slowest rank.
  /// FLOP/s in large square matmuls, on all ranks at once.
  double peak_flop_rate = 0;
};

/// Times `given.steps` steps of a workload on random data, by default 10, after two to warm up. `inputs.model` may
/// replace its language model. It reads no data, and of the files that the options name it writes only the trace.
BenchResult bench(Job& job, std::string_view workload_name, const Inputs& inputs = {}, const TrainOptions& given = {});

/// Compares each kernel, and with two ranks or more each collective, with the CPU's in fp32, on `rows` tokens, and
/// times it over `repeats` runs. `report` hears of each result as soon as it is known.
std::vector<SelftestResult> run_selftest(Job& job, int64_t rows, int repeats,
                                         const std::function<void(const SelftestResult&)>& report = {});

}  // namespace fsdp
