#include <nlohmann/json.hpp>

#include "fsdp/tools.h"
#include "hub/tokenizer_files.h"
#include "io/hub_cache.h"
#include "nn/module_access.h"
#include "runtime/check.h"
#include "sharding/state_source.h"
#include "sharding/weight_files.h"
#include "trainer/gguf/convert.h"
#include "trainer/gguf/vocabulary.h"
#include "trainer/tools/export_source.h"
#include "trainer/tools/sampler.h"

namespace fsdp::trainer {
namespace {

struct GgufFormat {
  std::string_view name;
  gguf::Type matrices;
  uint32_t file_type;  // This is llama.cpp's number for a file whose matrices are mostly of that type.
};

GgufFormat format_of(GgufType type) {
  switch (type) {
    case GgufType::kFloat16: return {"fp16", gguf::Type::kFloat16, 1};
    case GgufType::kBFloat16: return {"bf16", gguf::Type::kBFloat16, 32};
    case GgufType::kQ8: return {"q8_0", gguf::Type::kQ8, 7};
    case GgufType::kFloat32: break;
  }
  return {"fp32", gguf::Type::kFloat32, 0};
}

using ReadParameter = decltype(gguf::Parameters::read);

ReadParameter read_from_folder(const Path& folder, const models::LanguageModel& model) {
  const auto files = std::make_shared<const WeightFiles>(
      weight_files_in(folder), std::bind_front(&models::LanguageModel::parameter_name, &model));
  std::vector<ParameterSpec> specs;
  std::map<std::string, std::vector<std::string>> all_names;
  for (const nn::Parameter& parameter : model.parameters()) {
    specs.push_back(nn::ModuleAccess::spec(parameter));
    all_names[parameter.name()] = parameter.names();
  }
  files->check(specs);
  return [files, all_names](const std::string& name, int64_t first, const Tensor& to) {
    files->read(all_names.at(name), first, to);
  };
}

/// A checkpoint may be of a program's own model, so its config is not taken on trust.
ReadParameter read_from_source(const std::shared_ptr<const StateSource>& source, const models::LanguageModel& model) {
  std::map<std::string, std::string> stored;
  for (const auto& [name, entry] : source->entries()) {
    const std::optional<std::string> parameter = model.parameter_name(name);
    if (parameter && entry.alias_of.empty()) stored[*parameter] = name;
  }
  std::map<std::string, std::string> unclaimed = stored;
  for (const nn::Parameter& parameter : model.parameters()) {
    require(unclaimed.erase(parameter.name()) == 1 &&
                source->entries().at(stored[parameter.name()]).shape == parameter.shape(),
            "{} has no '{}' of the shape that its config.json describes. Export it as a folder instead",
            source->describe(), parameter.name());
  }
  if (!unclaimed.empty()) {
    fail("{} has '{}', which its config.json does not describe. Export it as a folder instead", source->describe(),
         unclaimed.begin()->second);
  }
  return [source, stored](const std::string& name, int64_t first, const Tensor& to) {
    source->read(stored.at(name), first, to);
  };
}

/// llama.cpp samples with these unless it is told otherwise. It keeps its own defaults for a model whose generation
/// config does not say whether to sample.
void add_sampling_defaults(const models::Config& generation, const Logger& log, gguf::Metadata& metadata) {
  const Sampler sampler = Sampler::resolve({}, generation, 0, log);
  const auto add = [&](const char* name, auto value) {
    metadata.emplace_back(fmt::format("general.sampling.{}", name), value);
  };
  if (sampler.repetition_penalty != 1) add("penalty_repeat", static_cast<float>(sampler.repetition_penalty));
  if (!generation.has("do_sample")) return;
  add("temp", static_cast<float>(sampler.temperature));
  add("top_k", static_cast<int32_t>(sampler.top_k));
  add("top_p", static_cast<float>(sampler.top_p));
  add("min_p", static_cast<float>(sampler.min_p));
}

gguf::Plan plan_file(const models::LanguageModel& model, const models::Config& config, const ExportSource& source,
                     const GgufFormat& format, const Logger& log) {
  gguf::Plan plan = gguf::plan_model(model, config);
  plan.metadata.insert(plan.metadata.begin(), {{"general.architecture", plan.architecture},
                                               {"general.type", std::string("model")},
                                               {"general.file_type", format.file_type},
                                               {"general.quantization_version", uint32_t{2}}});
  data::ModelTokenizer tokenizer(source.files, source.path);
  require(!tokenizer.tokenizer().is_bytes() || model.vocabulary() <= data::kByteTokens ||
              source.files.contains(models::kTokenizerFile),
          "{} has no {}, which a GGUF file needs. Put the model's own in a folder with it, and export that",
          source.path.string(), models::kTokenizerFile);
  gguf::plan_vocabulary(tokenizer, model.vocabulary(), plan);
  add_sampling_defaults(models::Config::parse(tokenizer.read_object(models::kGenerationFile).dump(),
                                              (source.path / models::kGenerationFile).string()),
                        log, plan.metadata);
  return plan;
}

/// A name that is no path may be a model's on the Hugging Face Hub.
ExportSource open_source(const Path& given) {
  if (present(given) || !is_hub_name(given.string())) return ExportSource::open(given);
  const auto source = models::ModelSource::find(given.string());
  require(!source.weights.empty(), "{} has no weights. Give a run, or a trained model's folder or OWNER/NAME",
          given.string());
  return ExportSource::open(source.folder);
}

}  // namespace
}  // namespace fsdp::trainer

void fsdp::export_gguf(const Path& source, const Path& out, const GgufOptions& options, const LogSink& log) {
  const trainer::GgufFormat format = trainer::format_of(options.type);
  // Weights start anywhere between two steps of q8_0, so the nearest step follows a small move on average.
  require(options.type != GgufType::kQ8 || options.rounding != Rounding::kStochastic,
          "q8_0 is rounded to the nearest, which keeps a short tuning there and adds less noise. Leave out --rounding");
  gguf::Writer::require_free(out);
  const trainer::ExportSource opened = trainer::open_source(source);
  require(opened.files.contains(models::kConfigFile), "{} holds no {}, which a GGUF file needs. Export it as a folder",
          opened.path.string(), models::kConfigFile);
  const std::string origin =
      opened.weights ? "the config in " + opened.path.string() : (opened.path / models::kConfigFile).string();
  const auto config = opened.weights ? models::Config::parse(opened.files.at(models::kConfigFile), origin)
                                     : models::read_config(opened.path);
  require(!models::is_image_model(config),
          "{} describes an image model, and GGUF is for language models. Export it as a folder", origin);
  const nn::Handle<models::LanguageModel> model = models::make_language_model(config);
  const Logger logger = Logger::to(log, 0);
  const gguf::Plan plan = trainer::plan_file(*model, config, opened, format, logger);

  gguf::Parameters parameters{.arrays = {},
                              .read = opened.weights ? trainer::read_from_source(opened.weights, *model)
                                                     : trainer::read_from_folder(opened.path, *model)};
  for (const nn::Parameter& each : model->parameters()) {
    parameters.arrays.push_back({each.name(), DType::kFloat32, each.shape()});
  }
  std::vector<gguf::TensorHeader> headers;
  headers.reserve(plan.tensors.size());
  for (const gguf::Conversion& each : plan.tensors) {
    headers.push_back({each.name, each.shape, gguf::stored_type(each, format.matrices)});
  }
  if (out.has_parent_path()) make_folder(out.parent_path());
  gguf::Writer file(out, plan.metadata, std::move(headers));
  gguf::write_tensors(plan.tensors, parameters, format.matrices, options.rounding.value_or(Rounding::kStochastic),
                      file);
  file.commit();

  for (const std::string& warning : plan.warnings) logger.warn(warning);
  opened.report(format.name, out, logger);
}
