// Pretrained models, from and to Hugging Face folders:
//
//     const auto model = models::load("HuggingFaceTB/SmolLM2-135M");
//     nn::auto_wrap(model, context, nn::by_type<models::DecoderBlock>());
//     ...
//     models::save(*model, job, "tuned");
//
// Loading allocates nothing, and reads only the headers of the weights. However the model is then sharded, each rank
// fills its own shards from the files.
#pragma once

#include <filesystem>
#include <functional>
#include <set>

#include "fsdp/core/download.h"
#include "fsdp/core/export.h"
#include "fsdp/models/family.h"
#include "fsdp/models/gpt2.h"
#include "fsdp/models/mlp.h"
#include "fsdp/models/resnet.h"

namespace fsdp {
class Job;
}  // namespace fsdp

namespace fsdp::models {

/// Declares a pretrained language model. `name` is a folder, or the OWNER/NAME of a model on the Hugging Face Hub,
/// which is downloaded if need be. One without weights is refused. `dropout` overrides all of the config's dropout
/// probabilities. A folder with one of PEFT's LoRA adapters gives its base with that adapter, ready to train further.
nn::Handle<LanguageModel> load(const std::string& name, std::optional<float> dropout = {});

/// Declares one of timm's pretrained ResNets likewise. With `classes`, it gets a new, random head for that many.
nn::Handle<ResNet> load_resnet(const std::string& name, std::optional<int64_t> classes = {});

/// Writes the weights and Stack::files as a folder that transformers or timm loads. The model must be sharded, and be
/// the whole of its job. It is collective, and only rank 0 writes. Adapters are merged into the weights of their
/// layers.
void save(const Stack& model, Job& job, const std::filesystem::path& folder, const ExportOptions& options = {});
/// Likewise writes only the weights of any module.
void save_merged(const nn::Module& model, Job& job, const std::filesystem::path& folder,
                 const ExportOptions& options = {});
/// Writes a model's LoRA adapters in PEFT's format, in fp32, with a Stack's tokenizer. Nothing else may have trained.
void save_adapter(const nn::Module& model, Job& job, const std::filesystem::path& folder);
/// Adds the adapters in such a folder to any model that is not sharded yet, as nn::add_lora would new ones.
void load_adapter(nn::Module& model, const std::filesystem::path& folder);

// The rest are the steps of the above, for an architecture of your own:
//
//     const auto source = models::ModelSource::find(name);
//     const auto model = nn::make<MyModel>(source.config);
//     models::load_weights(model, source);

/// Reads the config.json of a folder.
Config read_config(const std::filesystem::path& folder);

/// How much of a model is wanted. Each has those before it too.
enum class Needs : uint8_t { kConfig, kTokenizer, kWeights };

struct DownloadOptions {
  Needs needs = Needs::kWeights;
  /// It gets the config before any other file is downloaded, and throws to refuse the model.
  std::function<void(const Config&)> check{};
  /// It gets a line at the start, at each retry and at the end, and without a listener the progress now and then.
  std::function<void(const std::string& line)> log{};
  DownloadListener listener{};
};

/// Throws unless the config describes one of the library's own models.
void require_supported(const Config& config);

/// Brings the newest commit of a model into the Hugging Face cache, and returns its folder there.
std::filesystem::path download(const std::string& name, const DownloadOptions& options = {});
/// Does that once on each host of a job, for one commit, and by default with the job's log. However long it takes, the
/// job's timeout does not pass. Collective.
std::filesystem::path download(Job& job, const std::string& name, const DownloadOptions& options = {});

struct Adapter;

/// Says where a model comes from.
struct ModelSource {
  /// Looks for `name` as a folder, as a preset and in the Hugging Face cache, in that order. It downloads what the
  /// cache lacks, and makes no request if that has all. An adapter's folder gives its base, with `adapter` set.
  static ModelSource find(const std::string& name, const DownloadOptions& options = {});
  /// Likewise for all ranks of a job, as download() does. Collective.
  static ModelSource find(Job& job, const std::string& name, const DownloadOptions& options = {});
  static ModelSource preset(std::string_view name);

  /// Reads the files of the tokenizer, the chat templates and the generation config.
  ModelFiles tokenizer_files() const;
  /// Returns what else an export should have: the licences, the processor's configs, and a new model card that names
  /// this model and its licence.
  ModelFiles kept_files() const;

  bool is_pretrained() const { return !weights.empty() || weights_left_on_hub; }
  /// Returns no name for a model without weights.
  Origin origin() const;

  Config config;
  std::filesystem::path folder;                // A preset has none.
  std::vector<std::filesystem::path> weights;  // These are safetensors files. A preset or a bare config has none.
  std::string hub_name;                        // It is empty unless the folder is in the Hugging Face cache.
  bool weights_left_on_hub = false;            // They were not needed, so `weights` is empty.
  bool incomplete = false;                     // The Hub may have files for the tokenizer that the cache lacks.
  std::shared_ptr<const Adapter> adapter;      // Its type is the library's own.
};

struct WeightOptions {
  /// Turns the name of a file's tensor into the model's, or into nothing if the tensor is to be ignored. A
  /// LanguageModel's default is its parameter_name.
  std::function<std::optional<std::string>(const std::string& stored)> rename{};
  /// These parameters and buffers keep their own initialisation, whatever the files hold.
  std::set<std::string> left_out{};
  /// With bf16 or fp16, parameters get the values of an export in that dtype. Inference in it then keeps a short
  /// tuning, which rounding to the nearest would undo. Training needs the exact values.
  DType rounded_to = DType::kFloat32;
};

/// Throws unless the source has weights, and they are the model's parameters and buffers: none missing, none extra, and
/// each of the right shape.
void check_weights(const nn::Module& model, const ModelSource& source, const WeightOptions& options = {});

/// Checks likewise, and makes the weights the first values of a model that is not sharded yet. They stay with their
/// parameters if the model, or a part of it, then becomes part of another. The source's adapter is merged
/// into them, unless the model has adapters.
void load_weights(nn::Module& model, const ModelSource& source, const WeightOptions& options = {});

/// Makes a model that is not sharded yet keep the source's tensors that are no part of it, such as a vision tower's, so
/// that they pass into its checkpoints and exports. Call it before load_weights. Only a Decoder has such tensors.
void keep_other_parts(LanguageModel& model, const ModelSource& source);

/// Writes the files into a folder, with a config that says that the weights are `dtype`. It is not collective.
void write_model_files(const std::filesystem::path& folder, const ModelFiles& files, DType dtype);

/// A preset is a config with a name, such as "gpt-nano". It has no weights.
std::vector<std::string_view> preset_names();
std::optional<Config> find_preset(std::string_view name);
/// Returns the Hugging Face name of the trained model that people also call by this preset's name, if there is one.
std::optional<std::string_view> trained_namesake(std::string_view preset);

}  // namespace fsdp::models
