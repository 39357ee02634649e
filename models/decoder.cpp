#include "fsdp/models/decoder.h"

#include <algorithm>

#include "models/check.h"

namespace fsdp::models {
namespace {

/// Removes `start` from the front of `name`, and returns whether it was there.
bool take_prefix(std::string_view& name, std::string_view start) {
  if (!name.starts_with(start)) return false;
  name.remove_prefix(start.size());
  return true;
}

/// Holds tensors that nothing computes with, under the rest of their names.
class KeptTensors : public nn::Module {
 public:
  void add(std::string name, const Decoder::StoredShape& stored) {
    if (is_compute_type(stored.dtype)) {
      add_parameter(std::move(name), stored.shape, Init::constant(0)).freeze();
    } else {
      add_buffer(std::move(name), stored.shape, {}, stored.dtype == DType::kInt64 ? DType::kInt64 : DType::kInt32);
    }
  }

  Wrapping wrapping() const override { return Wrapping::kAlone; }
};

}  // namespace

Decoder::Decoder(DecoderOptions options)
    : options_(std::move(options)),
      rope_(make_rope_table(options_.rope, options_.head_size)),
      sliding_rope_(make_rope_table(options_.sliding_rope.value_or(options_.rope), options_.head_size)) {
  require(options_.by_layer.empty() || std::ssize(options_.by_layer) == options_.layers,
          "a decoder of {} layers has options for {}. Give by_layer an entry for each, or none", options_.layers,
          options_.by_layer.size());
  const std::string& prefix = options_.prefix;
  const Init init = Init::normal(options_.init_deviation);
  tokens_ = add_module<nn::Embedding>(prefix + "embed_tokens", options_.vocabulary, options_.width, init,
                                      options_.padding_token);
  for (int64_t i = 0; i < options_.layers; ++i) {
    layers_.push_back(add_block<DecoderBlock>(prefix + "layers." + std::to_string(i), options_, options_.layer(i)));
  }
  norm_ = add_module<nn::RmsNorm>(prefix + "norm", options_.width, options_.norm_epsilon, options_.norm_offset);
  add_head(tokens_, options_.tied_head, init, options_.head_name);
}

Decoder::Hidden Decoder::hidden_states(const nn::Variable& tokens, const nn::Documents& documents, Past* past) const {
  const auto angles_from = [&](const nn::RopeTable& table) {
    return past != nullptr ? table.angles(tokens.context(), tokens.shape()[1], past->length)
                           : table.angles(tokens, documents);
  };
  const nn::RopeAngles angles = angles_from(rope_);
  const nn::RopeAngles sliding_angles = options_.sliding_rope ? angles_from(sliding_rope_) : angles;
  if (past != nullptr) past->layers.resize(layers_.size());

  nn::Variable x = tokens_(tokens);
  if (options_.embedding_scale != 1) x = x * options_.embedding_scale;
  std::vector<nn::Variable> routings;
  for (int64_t i = 0; i < options_.layers; ++i) {
    const bool slides = options_.layer(i).type == LayerType::kSlidingAttention;
    auto [result, routing] =
        layers_[i](x, slides ? sliding_angles : angles, documents, past != nullptr ? &past->layers[i] : nullptr);
    x = std::move(result);
    if (routing.defined()) routings.push_back(std::move(routing));
  }
  Hidden hidden = norm_(x);
  if (!routings.empty() && past == nullptr) report_routing(hidden, routings, tokens.shape().numel());
  return hidden;
}

void Decoder::report_routing(Hidden& hidden, const std::vector<nn::Variable>& routings, int64_t tokens) const {
  const nn::Variable imbalance = nn::balancing_loss(routings, tokens);
  if (training() && options_.balancing_weight > 0) hidden.penalty = imbalance * options_.balancing_weight;
  hidden.metrics = {{"balancing_loss", imbalance},
                    {"expert_load_max", nn::busiest_load(routings)},
                    {"experts_idle", nn::idle_share(routings)}};
}

bool Decoder::continues(int64_t past_length, int64_t length) const {
  return rope_.agrees(past_length, length) && sliding_rope_.agrees(past_length, length);
}

nn::Handle<LanguageModel> Decoder::twin() const {
  const auto twin = nn::make<Decoder>(options_);
  twin->keep_other_parts(kept_);
  return twin;
}

std::optional<std::string> Decoder::parameter_name(const std::string& stored) const {
  if (in_other_part(stored)) return kept_.contains(stored) ? std::optional(stored) : std::nullopt;
  if (stored.ends_with("rotary_emb.inv_freq")) return {};  // Older files hold it, and it follows from the config.
  // What stands before a name depends on the class that saved it, and on the version of transformers.
  std::string_view name = stored;
  for (const char* wrapper : {"model.", "language_model.", "model."}) take_prefix(name, wrapper);
  const bool is_head = take_prefix(name, "lm_head");
  return (is_head ? options_.head_name : options_.prefix) + std::string(name);
}

bool Decoder::in_other_part(std::string_view stored) const {
  take_prefix(stored, "model.");
  return std::ranges::any_of(options_.other_parts,
                             [&](const std::string& part) { return stored.starts_with(part + "."); });
}

void Decoder::keep_other_parts(std::map<std::string, StoredShape> stored) {
  std::erase_if(stored,
                [&](const auto& tensor) { return !in_other_part(tensor.first) || kept_.contains(tensor.first); });
  std::map<std::string, nn::Handle<KeptTensors>> parts;
  for (const auto& [name, shape] : stored) {
    const size_t dot = name.find('.', name.starts_with("model.") ? std::size("model") : 0);
    const auto [part, is_new] = parts.try_emplace(name.substr(0, dot));
    if (is_new) make_own_unit(part->second = add_module<KeptTensors>(part->first));
    part->second->add(name.substr(dot + 1), shape);
  }
  kept_.merge(stored);
}

}  // namespace fsdp::models
