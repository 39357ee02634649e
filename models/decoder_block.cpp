// One layer of the decoder. Each projection is a statement of its own: the order of operations is that of the sums in
// backward, and compilers differ in the order of arguments.
#include <array>
#include <tuple>

#include "fsdp/models/decoder.h"

namespace fsdp::models {
namespace {

using nn::Handle;
using nn::Variable;

Handle<nn::Linear> make_linear(const DecoderOptions& options, int64_t inputs, int64_t outputs, bool bias) {
  return nn::make<nn::Linear>(inputs, outputs,
                              nn::LinearOptions{.bias = bias, .init = Init::normal(options.init_deviation)});
}

Handle<nn::RmsNorm> make_norm(const DecoderOptions& options, int64_t width) {
  return nn::make<nn::RmsNorm>(width, options.norm_epsilon, options.norm_offset);
}

}  // namespace

class DecoderBlock::Attention : public nn::Module {
 public:
  Attention(const DecoderOptions& options, const LayerOptions& layer)
      : settings_{.heads = options.heads, .scale = options.attention_scale},
        head_size_(options.head_size),
        key_width_(options.key_value_heads * options.head_size),
        gated_(options.gated_attention),
        rotates_(layer.rope) {
    if (layer.type == LayerType::kSlidingAttention) settings_.window = options.window;
    const int64_t result_width = options.heads * head_size_;
    const int64_t query_width = gated_ ? 2 * result_width : result_width;
    const auto from_stream = [&](int64_t width) {
      return make_linear(options, options.width, width, options.qkv_bias);
    };
    if (options.fused_projections) {
      qkv_ = adopt("qkv_proj", from_stream(query_width + 2 * key_width_));
    } else {
      query_ = adopt("q_proj", from_stream(query_width));
      key_ = adopt("k_proj", from_stream(key_width_));
      value_ = adopt("v_proj", from_stream(key_width_));
    }
    out_ = adopt("o_proj", make_linear(options, result_width, options.width, options.output_bias));
    if (options.qk_norm) {
      query_norm_ = adopt("q_norm", make_norm(options, head_size_));
      key_norm_ = adopt("k_norm", make_norm(options, head_size_));
    }
    dropout_ = add_module<nn::Dropout>("dropout", options.attention_dropout);
  }

  /// The result is added to `residual`, if that is defined.
  Variable forward(const Variable& x, const Variable& residual, const nn::RopeAngles& angles,
                   const nn::Documents& documents, nn::KvCache* cache) const {
    auto [q, k, v] = project(x);
    Variable gate;
    if (gated_) std::tie(q, gate) = split_heads(q);
    q = place(q, query_norm_, angles);
    k = place(k, key_norm_, angles);

    nn::AttentionOptions settings = settings_;
    settings.documents = documents;
    settings.dropout = dropout_->probability();
    settings.cache = cache;
    Variable mixed = nn::attention(q, k, v, settings);
    if (gated_) mixed = nn::glu(gate, mixed, Gate::kSigmoid);
    return residual.defined() ? out_(mixed, residual) : out_(mixed);
  }

 private:
  /// The elements of a braced list are evaluated in order.
  std::array<Variable, 3> project(const Variable& x) const {
    if (!qkv_) return {query_(x), key_(x), value_(x)};
    const Variable all = qkv_(x);
    const int64_t query_width = all.shape()[-1] - 2 * key_width_;
    return {nn::slice(all, 0, query_width, -1), nn::slice(all, query_width, key_width_, -1),
            nn::slice(all, query_width + key_width_, key_width_, -1)};
  }

  static Variable by_head(const Variable& x, int64_t size) { return nn::reshape(x, {x.shape().numel() / size, size}); }

  /// Returns the first halves of all heads, and the second halves.
  std::pair<Variable, Variable> split_heads(const Variable& x) const {
    const Variable heads = by_head(x, 2 * head_size_);
    const auto half = [&](int64_t first) {
      return nn::reshape(nn::slice(heads, first, head_size_, -1), x.shape().with(-1, x.shape()[-1] / 2));
    };
    return {half(0), half(head_size_)};
  }

  /// Normalises each head, if there is a norm, and rotates it to its position.
  Variable place(Variable x, const Handle<nn::RmsNorm>& norm, const nn::RopeAngles& angles) const {
    if (norm) x = nn::reshape(norm(by_head(x, head_size_)), x.shape());
    return rotates_ ? nn::rope(x, angles) : x;
  }

  nn::AttentionOptions settings_;
  int64_t head_size_, key_width_;
  bool gated_, rotates_;
  Handle<nn::Linear> qkv_, query_, key_, value_, out_;
  Handle<nn::RmsNorm> query_norm_, key_norm_;
  Handle<nn::Dropout> dropout_;
};

class DecoderBlock::Mlp : public nn::Module {
 public:
  explicit Mlp(const DecoderOptions& options) : function_(options.gate) {
    const auto from_stream = [&](int64_t width) {
      return make_linear(options, options.width, width, options.mlp_bias);
    };
    if (options.fused_projections) {
      gate_and_up_ = adopt("gate_up_proj", from_stream(2 * options.hidden_width));
    } else {
      gate_ = adopt("gate_proj", from_stream(options.hidden_width));
      up_ = adopt("up_proj", from_stream(options.hidden_width));
    }
    down_ = adopt("down_proj", make_linear(options, options.hidden_width, options.width, options.mlp_bias));
  }

  /// The result is added to `residual`, if that is defined.
  Variable forward(const Variable& x, const Variable& residual) const {
    return residual.defined() ? down_(expand(x), residual) : down_(expand(x));
  }

 private:
  Variable expand(const Variable& x) const {
    if (gate_and_up_) return nn::glu(gate_and_up_(x), function_);
    const Variable gate = gate_(x);
    return nn::glu(gate, up_(x), function_);
  }

  Gate function_;
  Handle<nn::Linear> gate_and_up_, gate_, up_, down_;
};

DecoderBlock::DecoderBlock(const DecoderOptions& options, const LayerOptions& layer) {
  const auto add_norm = [&](const char* name) { return adopt(name, make_norm(options, options.width)); };
  before_mixer_ = add_norm("input_layernorm");
  if (layer.type == LayerType::kLinearAttention) {
    delta_net_ = add_module<nn::GatedDeltaNet>("linear_attn", options.delta_net);
  } else {
    attention_ = add_module<Attention>("self_attn", options, layer);
  }
  // The same name means a norm of attention's result where there are four, and otherwise one of the MLP's input.
  (options.sandwich_norms ? after_mixer_ : before_mlp_) = add_norm("post_attention_layernorm");
  if (options.sandwich_norms) {
    before_mlp_ = add_norm("pre_feedforward_layernorm");
    after_mlp_ = add_norm("post_feedforward_layernorm");
  }
  if (layer.sparse) {
    experts_ = add_module<nn::MixtureOfExperts>("mlp", options.experts);
  } else {
    mlp_ = add_module<Mlp>("mlp", options);
  }
  dropout_ = add_module<nn::Dropout>("dropout", options.residual_dropout.value_or(0));
}

std::pair<Variable, Variable> DecoderBlock::forward(const Variable& input, const nn::RopeAngles& angles,
                                                    const nn::Documents& documents, Past::Layer* past) const {
  const Variable x = mix_tokens(input, angles, documents, past);
  const Variable normed = before_mlp_(x);
  if (experts_) {
    const auto [mixed, routing] = experts_(normed);
    return {add_to_stream(x, mixed, after_mlp_), routing};
  }
  return {projections_add() ? mlp_(normed, x) : add_to_stream(x, mlp_(normed, Variable()), after_mlp_), {}};
}

Variable DecoderBlock::mix_tokens(const Variable& input, const nn::RopeAngles& angles, const nn::Documents& documents,
                                  Past::Layer* past) const {
  const Variable normed = before_mixer_(input);
  if (delta_net_) {
    if (past != nullptr && !past->delta_net) past->delta_net.emplace();
    nn::DeltaNetCache* state = past != nullptr && past->delta_net ? &*past->delta_net : nullptr;
    return add_to_stream(input, delta_net_(normed, documents, state), after_mixer_);
  }
  nn::KvCache* cache = past != nullptr ? &past->attention : nullptr;
  if (projections_add()) return attention_(normed, input, angles, documents, cache);
  return add_to_stream(input, attention_(normed, Variable(), angles, documents, cache), after_mixer_);
}

Variable DecoderBlock::add_to_stream(const Variable& stream, const Variable& branch,
                                     const Handle<nn::RmsNorm>& norm) const {
  return stream + dropout_(norm ? norm(branch) : branch);
}

}  // namespace fsdp::models
