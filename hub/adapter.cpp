#include "hub/adapter.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "fsdp/core/format.h"
#include "hub/tokenizer_files.h"
#include "io/json.h"
#include "nn/lora.h"
#include "nn/module_access.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "sharding/weight_files.h"

namespace fsdp::models {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";
/// One note names the parameters of the base that were in NF4, each on a line. The other has the base's
/// Origin::sample and its name.
constexpr const char* kQuantizedNote = "base_in_nf4";
constexpr const char* kBaseNote = "base_sample";
constexpr std::string_view kMergeRemedy = "Merge it into its base with PEFT's merge_and_unload, and give that model";

/// PEFT names a layer by where transformers has it in memory. For some multimodal models, files have another order.
std::string peft_path(std::string path) {
  using Renaming = std::pair<std::string_view, std::string_view>;
  for (const auto& [stored, in_memory] :
       {Renaming{"language_model.model.", "model.language_model."}, Renaming{"language_model.lm_head", "lm_head"}}) {
    if (path.starts_with(stored)) path.replace(0, stored.size(), in_memory);
  }
  return path;
}

std::string last_name(std::string_view path) {
  if (path.ends_with(".weight")) path.remove_suffix(std::size(".weight") - 1);
  return std::string(path.substr(path.rfind('.') + 1));
}

/// Returns short names such as "q_proj" if they choose just these layers, and otherwise whole paths. PEFT would also
/// take a vision tower's layers of those names, and stacked experts.
std::set<std::string> name_targets(const nn::Module& model, const std::vector<nn::Linear*>& adapted) {
  std::set<std::string> names, paths;
  for (const nn::Linear* layer : adapted) {
    names.insert(last_name(layer->path()));
    paths.insert(peft_path(layer->path()));
  }
  const auto is_named = [&](const nn::Parameter& each) { return names.contains(last_name(each.name())); };
  return std::ranges::count_if(model.parameters(), is_named) == std::ssize(adapted) ? names : paths;
}

/// PEFT has some forty settings, and gains more. Each of those that we lack does nothing while it is null, false or
/// empty.
void refuse_other_settings(const Json& config, const std::string& origin) {
  const std::set<std::string_view> followed{
      "peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "base_model_name_or_path", "revision", "bias",
      "task_type", "init_lora_weights",
      // The matrices themselves say which layers they are for.
      "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out",
      // These have no effect on a trained adapter, or none without a setting that is refused.
      "auto_mapping", "peft_version", "inference_mode", "megatron_core", "qalora_group_size", "eva_config",
      "runtime_config", "ensure_weight_tying"};
  const auto refuse = [&](const std::string& key) {
    fail("{} has {}: {}, which is not supported. {}", origin, quote(key), quote(config.at(key).dump()), kMergeRemedy);
  };
  const auto allow_only = [&](const char* key, const Json& values) {
    const Json value = config.value(key, Json());
    if (!value.is_null() && std::find(values.begin(), values.end(), value) == values.end()) refuse(key);
  };
  allow_only("peft_type", {"LORA"});
  allow_only("task_type", {"CAUSAL_LM"});
  allow_only("bias", {"none"});
  allow_only("init_lora_weights", {true, false, "gaussian", "eva", "orthogonal"});  // The others change the base.
  for (const auto& [key, value] : config.items()) {
    if (!followed.contains(key) && !value.empty() && value != false) refuse(key);
  }
}

}  // namespace

AdapterDescription AdapterDescription::of(const nn::Module& model, const Origin& base) {
  const std::vector<nn::Linear*> layers = nn::adapted_layers(model);
  require(!layers.empty(), "the model has no adapters. Call nn::add_lora before you shard it");
  AdapterDescription description;
  for (const nn::Parameter& parameter : nn::base_parameters(model)) {
    require(!parameter.trainable(),
            "'{}' trains beside the adapters, and an adapter's file would lose that. Save the merged model",
            parameter.name());
    if (nn::ModuleAccess::storage(parameter).quantized) description.notes[kQuantizedNote] += parameter.name() + "\n";
  }
  if (base.sample != 0) description.notes[kBaseNote] = fmt::format("{} {}", base.sample, base.name);
  const nn::LoraOptions& options = layers.front()->adapter()->options;
  const double alpha = options.alpha.value();
  const auto text_or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  const Json config{
      {"peft_type", "LORA"},
      {"task_type", dynamic_cast<const LanguageModel*>(&model) != nullptr ? Json("CAUSAL_LM") : Json()},
      {"base_model_name_or_path", text_or_null(base.name)},
      {"revision", text_or_null(base.commit)},
      {"r", options.rank},
      {"lora_alpha", alpha == std::trunc(alpha) && alpha < 0x1p53 ? Json(std::llround(alpha)) : Json(alpha)},
      {"lora_dropout", std::stod(fmt::format("{}", options.dropout))},
      {"use_rslora", options.rank_stabilized},
      {"target_modules", name_targets(model, layers)},
      {"fan_in_fan_out", layers.front()->layout() == nn::WeightLayout::kInOut},
      {"bias", "none"},
      {"inference_mode", true}};
  description.config = config.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
  return description;
}

bool Adapter::is_in(const Path& folder) {
  return present(folder / kAdapterConfigFile) && weight_files_in(folder).empty();
}

Adapter::Adapter(AdapterDescription described, std::string from)
    : description(std::move(described)), origin(std::move(from)) {
  constexpr int64_t kPeftRank = 8, kPeftAlpha = 8;
  refuse_other_settings(parse_json_object(description.config, origin), origin);
  const Config config = Config::parse(description.config, origin);
  base = {config.text("base_model_name_or_path", ""), config.text("revision", "")};
  if (base.commit == "main") base.commit.clear();
  if (!base.commit.empty() &&
      (base.commit.size() != 40 || base.commit.find_first_not_of("0123456789abcdef") != std::string::npos)) {
    config.refuse("revision", "null, \"main\" or the whole hash of a commit");
  }
  options = {.rank = config.count({"r"}, kPeftRank),
             .alpha = config.positive("lora_alpha", kPeftAlpha),
             .dropout = config.number("lora_dropout", 0, 1),
             .rank_stabilized = config.flag("use_rslora", false)};
  const auto note = [&](const char* key) { return description.notes.contains(key) ? description.notes.at(key) : ""; };
  // Whoever has named another base in the config may well mean other weights.
  if (note(kBaseNote).ends_with(" " + base.name)) std::istringstream(note(kBaseNote)) >> base.sample;
  std::istringstream lines(note(kQuantizedNote));
  for (std::string name; std::getline(lines, name);) quantized.insert(name);
}

Adapter Adapter::open(const Path& folder) {
  const Path path = folder / kAdapterWeightsFile;
  require(present(path), "{} has no {}. Load the adapter in PEFT, and save it with save_pretrained", folder.string(),
          kAdapterWeightsFile);
  const SafetensorsReader header(path);
  Adapter adapter({read_json_object(folder / kAdapterConfigFile, kMaxConfigBytes).dump(2) + "\n", header.metadata()},
                  folder / kAdapterConfigFile);
  adapter.origin = path;
  adapter.folder = folder;
  adapter.hash = derive_key(0, fingerprint(File(path, File::Mode::kRead).map().bytes()));
  const auto files = std::make_shared<const WeightFiles>(std::vector{path});
  for (const auto& [name, tensor] : header.tensors()) {
    require(is_compute_type(tensor.dtype), "{} is {} in {}. Save the adapter as fp32, bf16 or fp16", quote(name),
            tensor.dtype, path.string());
    const auto read = [files, names = std::vector{name}](int64_t first, const Tensor& to) {
      files->read(names, first, to);
    };
    adapter.matrices[name.substr(name.starts_with(kPeftPrefix) ? kPeftPrefix.size() : 0)] = {tensor.shape, read};
  }
  return adapter;
}

std::vector<Adapter::Layer> Adapter::layers_of(const nn::Module& model) const {
  const auto* language_model = dynamic_cast<const LanguageModel*>(&model);
  std::map<std::string, std::string> unclaimed;
  for (const auto& [name, matrix] : matrices) {
    const std::string own = language_model != nullptr ? language_model->parameter_name(name).value_or(name) : name;
    require(unclaimed.emplace(own, name).second, "{} holds a second copy of {}. Keep one", origin, quote(name));
  }
  std::vector<Layer> layers;
  for (nn::Linear* linear : nn::linear_layers(model)) {
    const std::string path = linear->path() + (linear->is_root() ? "" : ".");
    const auto a = unclaimed.extract(path + std::string(nn::kLoraA)),
               b = unclaimed.extract(path + std::string(nn::kLoraB));
    if (!a && !b) continue;
    require(a && b, "{} has only one of the two matrices for '{}'. Fetch it again", origin, linear->path());
    const Layer& layer = layers.emplace_back(Layer{linear, matrices.at(a.mapped()), matrices.at(b.mapped())});
    const Shape a_shape{options.rank, linear->inputs()}, b_shape{linear->outputs(), options.rank};
    require(
        layer.a.shape == a_shape && layer.b.shape == b_shape,
        "{} has matrices of {} and {} for '{}', which at rank {} needs {} and {}. Check that the adapter belongs to "
        "this base",
        origin, layer.a.shape, layer.b.shape, linear->path(), options.rank, a_shape, b_shape);
    require(linear->weight.names().size() == 1, "{} adapts '{}', which is tied to '{}', and that is not supported",
            origin, linear->path(), linear->weight.name());
  }
  if (!unclaimed.empty()) {
    fail("{} holds {}, which is no lora_A or lora_B of a linear layer of the model. {}", origin,
         quote(unclaimed.begin()->second), kMergeRemedy);
  }
  require(!layers.empty(), "{} holds no matrices. Save the adapter again, with its weights gathered", origin);
  return layers;
}

void attach_adapter(nn::Module& model, const Adapter& adapter) {
  const std::vector<Adapter::Layer> layers = adapter.layers_of(model);
  std::vector<nn::Linear*> targets(layers.size());
  std::ranges::transform(layers, targets.begin(), &Adapter::Layer::linear);
  nn::adapt_layers(model, targets, adapter.options);
  for (const Adapter::Layer& layer : layers) {
    nn::ModuleAccess::set_first_values(layer.linear->adapter()->a, {layer.a.read, adapter.hash});
    nn::ModuleAccess::set_first_values(layer.linear->adapter()->b, {layer.b.read, adapter.hash});
  }
  for (const nn::Parameter& parameter : model.parameters()) {
    nn::ModuleAccess::storage(parameter).quantized = adapter.quantized.contains(parameter.name());
  }
}

void write_adapter(const Path& folder, const AdapterDescription& description,
                   const std::map<std::string, Shape>& shapes,
                   const std::function<void(const std::string& name, const Tensor& to)>& read) {
  const auto stored_name = [](const std::string& name) { return std::string(kPeftPrefix) + peft_path(name); };
  std::vector<TensorInfo> tensors;
  tensors.reserve(shapes.size());
  for (const auto& [name, shape] : shapes) tensors.push_back({stored_name(name), DType::kFloat32, shape});
  Metadata metadata = description.notes;
  metadata["format"] = "pt";
  make_folder(folder);
  SafetensorsWriter file(folder / kAdapterWeightsFile, std::move(tensors), metadata);
  for (const auto& [name, shape] : shapes) {
    std::vector<float> values(shape.numel());
    read(name, Tensor::borrow(values));
    file.append(stored_name(name), Tensor::borrow(values));
  }
  file.commit();
  write_file(folder / kAdapterConfigFile, description.config);
}

}  // namespace fsdp::models
