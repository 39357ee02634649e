// Moves a model's weights and files from and to a Hugging Face folder.
#include <nlohmann/json.hpp>

#include <algorithm>

#include "collectives/agreement.h"
#include "fsdp/core/format.h"
#include "fsdp/job.h"
#include "fsdp/models.h"
#include "hub/merge.h"
#include "io/json.h"
#include "nn/lora.h"
#include "nn/module_access.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "sharding/job_handle.h"
#include "sharding/weight_files.h"
#include "sharding/weights_writer.h"

namespace fsdp::models {
namespace {

using nn::ModuleAccess;

[[noreturn]] void refuse_without_weights(const ModelSource& source) {
  const std::string& origin = source.config.origin();
  const std::optional<std::string_view> trained = source.folder.empty() ? trained_namesake(origin) : std::nullopt;
  fail("{} comes with no weights to load. {}For random weights, make the model from the config of ModelSource::find",
       origin, trained ? fmt::format("The trained model is {}. ", *trained) : "");
}

/// Reads the files' headers, and checks them against the model.
std::shared_ptr<const WeightFiles> open_weights(const nn::Module& model, const ModelSource& source,
                                                const WeightOptions& options) {
  if (source.weights.empty()) refuse_without_weights(source);
  require(model.is_root(), "module '{}' is a part of another. Load its weights before you add it to that",
          model.name());
  WeightFiles::Rename rename = options.rename;
  if (const auto* language_model = dynamic_cast<const LanguageModel*>(&model); language_model != nullptr && !rename) {
    rename = std::bind_front(&LanguageModel::parameter_name, language_model);
  }
  auto files = std::make_shared<const WeightFiles>(source.weights, rename, options.left_out);
  std::vector<ParameterSpec> parameters;
  for (const nn::Parameter& parameter : nn::base_parameters(model)) parameters.push_back(ModuleAccess::spec(parameter));
  std::vector<BufferSpec> buffers;
  for (const nn::Buffer& buffer : model.buffers()) buffers.push_back(ModuleAccess::spec(buffer));
  files->check(parameters, buffers);
  if (source.adapter) source.adapter->layers_of(model);
  // A plan, and a run that resumes from a checkpoint, must store frozen weights as a run that reads the files does.
  for (const nn::Parameter& parameter : nn::base_parameters(model)) {
    const std::vector<std::string> names = parameter.names();
    if (files->holds(names)) ModuleAccess::storage(parameter).exact = format_of(files->dtype_of(names));
  }
  return files;
}

uint64_t hash_of_files(const std::vector<Path>& paths) {
  uint64_t hash = 0;
  for (const Path& path : paths) hash = derive_key(hash, fingerprint(File(path, File::Mode::kRead).map().bytes()));
  return hash;
}

void round_first_values(const nn::Module& model, DType dtype) {
  std::vector<TensorInfo> arrays;
  for (const nn::Parameter& each : model.parameters()) arrays.push_back({each.name(), DType::kFloat32, each.shape()});
  const auto exported = std::make_shared<const ExportedTensors>(arrays);
  for (const nn::Parameter& parameter : model.parameters()) {
    const std::optional<PretrainedValues> exact = ModuleAccess::spec(parameter).pretrained;
    if (!exact) continue;
    const auto read = [read_exact = exact->read, exported, name = parameter.name(), dtype](int64_t first,
                                                                                           const Tensor& to) {
      read_exact(first, to);
      round_as_exported(to, dtype, *exported, name, first);
    };
    ModuleAccess::set_first_values(parameter, PretrainedValues{read, exact->files_hash});
    ModuleAccess::storage(parameter).exact = format_of(dtype);
  }
}

template <class T>
std::vector<double> read_whole(const WeightFiles& files, const nn::Buffer& buffer) {
  std::vector<T> values(buffer.shape().numel());
  files.read({buffer.name()}, 0, Tensor::borrow(values), WeightFiles::Kind::kBuffer);
  return {values.begin(), values.end()};
}

/// Every rank keeps the whole of a buffer, so there is nothing to gain by reading it later.
std::vector<double> read_buffer(const WeightFiles& files, const nn::Buffer& buffer) {
  if (buffer.dtype() == DType::kInt32) return read_whole<int32_t>(files, buffer);
  return buffer.dtype() == DType::kInt64 ? read_whole<int64_t>(files, buffer) : read_whole<float>(files, buffer);
}

std::string with_dtype(std::string_view config, DType dtype) {
  const std::map<DType, const char*> names{
      {DType::kFloat32, "float32"}, {DType::kBFloat16, "bfloat16"}, {DType::kFloat16, "float16"}};
  require(names.contains(dtype), "weights cannot be exported as {}. Give fp32, bf16 or fp16", dtype);
  Json json = parse_json_object(config, kConfigFile);
  json["dtype"] = json["torch_dtype"] = names.at(dtype);       // These are the spellings of transformers 5 and 4.
  for (const char* part : {"text_config", "vision_config"}) {  // Each part of a multimodal model loads as its own says.
    if (json.value(part, Json()).is_object()) json[part]["dtype"] = json[part]["torch_dtype"] = names.at(dtype);
  }
  return json.dump(2) + "\n";
}

/// An export takes all of the job's parameters, under the names that they have there.
void require_whole_job(const nn::Module& model, Job& job, const Engine& engine) {
  const std::vector<nn::Parameter> parameters = model.parameters();
  for (const nn::Parameter& parameter : parameters) {
    const nn::ParameterBinding* binding = ModuleAccess::binding(parameter);
    require(binding != nullptr && &binding->context->job() == &job,
            "'{}' is not sharded in this job. Shard the whole model before you save it", parameter.name());
  }
  require(model.is_root() && parameters.size() == engine.parameters().size(),
          "the job holds more than this model, which its config could not describe. Use Job::export_weights");
}

void write_files_on_rank_0(Job& job, const Path& folder, const ModelFiles& files, DType dtype) {
  job.handle()->call([&](JobState& state) {
    together(state.engine().host(), "write a model's files", [&] {
      if (job.rank() == 0) write_model_files(folder, files, dtype);
    });
  });
}

}  // namespace

void check_weights(const nn::Module& model, const ModelSource& source, const WeightOptions& options) {
  open_weights(model, source, options);
}

void load_weights(nn::Module& model, const ModelSource& source, const WeightOptions& options) {
  for (const nn::Module* module : model.modules()) {
    require(!module->sharded(), "module '{}' is sharded already. Load the weights first, or use Job::import_weights",
            module->name());
  }
  for (const nn::Parameter& parameter : model.parameters()) {
    require(!parameter.sharded(), "'{}' is sharded already. Load the weights first, or use Job::import_weights",
            parameter.name());
  }
  const std::shared_ptr<const WeightFiles> files = open_weights(model, source, options);
  const uint64_t hash = hash_of_files(source.weights);
  for (const nn::Buffer& buffer : model.buffers()) {
    if (files->holds({buffer.name()})) ModuleAccess::set_first_values(buffer, read_buffer(*files, buffer));
  }
  for (const nn::Parameter& parameter : model.parameters()) {
    const std::vector<std::string> names = parameter.names();
    if (!files->holds(names)) continue;  // It is left out.
    const auto read = [files, names](int64_t first, const Tensor& to) { files->read(names, first, to); };
    ModuleAccess::set_first_values(parameter, PretrainedValues{read, hash});
  }
  if (source.adapter && nn::adapted_layers(model).empty()) {
    merge_adapter(model, *source.adapter);
  } else if (auto* stack = dynamic_cast<Stack*>(&model)) {
    stack->origin = source.origin();
  }
  if (options.rounded_to != DType::kFloat32) round_first_values(model, options.rounded_to);
}

void load_adapter(nn::Module& model, const Path& folder) {
  require(present(folder / kAdapterConfigFile), "{} has no {}. Give the folder of an adapter", folder.string(),
          kAdapterConfigFile);
  attach_adapter(model, Adapter::open(folder));
}

void keep_other_parts(LanguageModel& model, const ModelSource& source) {
  auto* decoder = dynamic_cast<Decoder*>(&model);
  if (decoder == nullptr || decoder->options().other_parts.empty()) return;
  std::map<std::string, Decoder::StoredShape> stored;
  for (const Path& path : source.weights) {
    const SafetensorsReader file(path);
    for (const auto& [name, tensor] : file.tensors()) stored[name] = {tensor.shape, tensor.dtype};
  }
  decoder->keep_other_parts(std::move(stored));
}

nn::Handle<LanguageModel> load(const std::string& name, std::optional<float> dropout) {
  const ModelSource source = ModelSource::find(name, {.check = require_supported});
  require(!is_image_model(source.config), "{} describes an image model. Use load_resnet", source.config.origin());
  nn::Handle<LanguageModel> model = make_language_model(source.config, dropout);
  keep_other_parts(*model, source);
  if (source.adapter) attach_adapter(model, *source.adapter);
  load_weights(model, source);
  model->files.merge(source.tokenizer_files());
  model->files.merge(source.kept_files());
  return model;
}

nn::Handle<ResNet> load_resnet(const std::string& name, std::optional<int64_t> classes) {
  const ModelSource source = ModelSource::find(name, {.check = ImageConfig::read});
  ImageConfig config = ImageConfig::read(source.config);
  WeightOptions options;
  if (classes) {
    require(*classes >= 1, "a ResNet needs at least 1 class, not {}", *classes);
    config.classes = *classes;
    config.class_names.clear();
    options.left_out.insert(ResNet::kHead.begin(), ResNet::kHead.end());
  }
  nn::Handle<ResNet> model = nn::make<ResNet>(config.resnet());
  load_weights(model, source, options);
  model->files[kConfigFile] = config.exported(source.config);
  model->files.merge(source.kept_files());
  return model;
}

void write_model_files(const Path& folder, const ModelFiles& files, DType dtype) {
  for (const auto& [name, contents] : files) {
    const Path path = name;
    require(path.is_relative() && path.has_filename() && std::find(path.begin(), path.end(), "..") == path.end(),
            "{} is not the name of a file within a model's folder", quote(name));
    make_folder((folder / path).parent_path());
    write_file(folder / path, name == kConfigFile ? with_dtype(contents, dtype) : contents);
  }
}

void save(const Stack& model, Job& job, const Path& folder, const ExportOptions& options) {
  save_merged(model, job, folder, options);
  write_files_on_rank_0(job, folder, model.files, options.dtype);
}

void save_merged(const nn::Module& model, Job& job, const Path& folder, const ExportOptions& options) {
  export_with(job, folder, options.dtype, [&](Engine& engine, const Path& path) {
    require_whole_job(model, job, engine);
    save_merged_weights(model, engine, path, options);
  });
}

void save_adapter(const nn::Module& model, Job& job, const Path& folder) {
  const auto* stack = dynamic_cast<const Stack*>(&model);
  const AdapterDescription description = AdapterDescription::of(model, stack != nullptr ? stack->origin : Origin());
  require(weight_files_in(folder).empty(),
          "{} holds a model, which an adapter beside it would change. Give another folder", folder.string());
  export_with(job, folder, DType::kFloat32, [&](Engine& engine, const Path& path) {
    require_whole_job(model, job, engine);
    save_adapter_weights(model, engine, path, description);
  });
  if (stack != nullptr) write_files_on_rank_0(job, folder, files_for_adapter(stack->files), DType::kFloat32);
}

}  // namespace fsdp::models
