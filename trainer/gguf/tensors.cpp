// The names and the layouts that llama.cpp gives to a model's parameters.
#include "trainer/gguf/tensors.h"

#include <cmath>
#include <map>

#include "runtime/check.h"

namespace fsdp::gguf {
namespace {

using NameTable = std::map<std::string_view, std::string_view>;

/// A parameter's name, in its parts.
struct NameParts {
  NameParts(std::string_view name, std::string_view prefix, std::string_view blocks) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
    if (name.starts_with(blocks)) {
      const size_t end = name.find('.', blocks.size()) + 1;
      block = fmt::format("blk.{}", name.substr(blocks.size(), end - blocks.size()));
      name.remove_prefix(end);
    }
    if (name.ends_with(".weight") || name.ends_with(".bias")) kind = name.substr(name.rfind('.'));
    module = name.substr(0, name.size() - kind.size());
  }

  std::string block, module, kind;  // These are such as "blk.7.", "mlp.up_proj" and ".weight".
};

Conversion renamed(const nn::Parameter& parameter, const NameParts& parts, const NameTable& names) {
  const auto found = names.find(parts.module);
  require(found != names.end(), "llama.cpp has no place for the parameter '{}'", parameter.name());
  return {.name = fmt::format("{}{}{}", parts.block, found->second, parts.kind),
          .shape = {parameter.shape().extents().begin(), parameter.shape().extents().end()},
          .parameter = parameter.name()};
}

/// Reorders a layer's outputs, which are the rows of a matrix and the elements of a vector.
void reorder_outputs(Conversion& tensor, Conversion::IndexMap source) {
  (tensor.shape.size() == 1 ? tensor.column : tensor.row) = std::move(source);
}

/// transformers puts the value heads that share a key head side by side, and llama.cpp deals them out in rounds. The
/// heads have `size` elements each, and start at `first`.
Conversion::IndexMap value_heads_in_rounds(const nn::GatedDeltaNetOptions& net, int64_t size, int64_t first = 0) {
  return [=](int64_t index) {
    if (index < first) return index;
    const int64_t head = (index - first) / size, sharing = net.value_heads / net.key_heads;
    return first + (head % net.key_heads * sharing + head / net.key_heads) * size + (index - first) % size;
  };
}

void adapt_delta_net(Conversion& tensor, std::string_view module, const nn::GatedDeltaNetOptions& net) {
  if (module == "conv1d") {
    tensor.shape = {tensor.shape.front(), tensor.shape.back()};
    tensor.stays_fp32 = true;
  }
  if (module == "A_log") tensor.change = [](float value) { return -std::exp(value); };
  if (module == "in_proj_qkv" || module == "conv1d") {
    tensor.row = value_heads_in_rounds(net, net.value_head_size, 2 * net.key_heads * net.key_head_size);
  } else if (module == "out_proj") {
    tensor.column = value_heads_in_rounds(net, net.value_head_size);
  } else if (module != "norm") {
    reorder_outputs(tensor, value_heads_in_rounds(net, module == "in_proj_z" ? net.value_head_size : 1));
  }
}

/// Each expert's rows are its gate's and then its up projection's, which llama.cpp stacks apart.
Conversion half_of_experts(const nn::Parameter& parameter, std::string name, int64_t half) {
  const Shape& shape = parameter.shape();
  const int64_t rows = shape[1] / 2;
  return {.name = std::move(name),
          .shape = {shape[0], rows, shape[2]},
          .parameter = parameter.name(),
          .row = [=](int64_t row) { return (2 * (row / rows) + half) * rows + row % rows; }};
}

NameTable decoder_names(const models::DecoderOptions& options, const GraphHabits& habits) {
  const bool follows_attention = options.sandwich_norms || !habits.has_ffn_norm;
  return {{"embed_tokens", "token_embd"},
          {"norm", "output_norm"},
          {options.head_name, "output"},
          {"input_layernorm", "attn_norm"},
          {"post_attention_layernorm", follows_attention ? "post_attention_norm" : "ffn_norm"},
          {"pre_feedforward_layernorm", "ffn_norm"},
          {"post_feedforward_layernorm", "post_ffw_norm"},
          {"self_attn.q_proj", "attn_q"},
          {"self_attn.k_proj", "attn_k"},
          {"self_attn.v_proj", "attn_v"},
          {"self_attn.qkv_proj", "attn_qkv"},
          {"self_attn.o_proj", "attn_output"},
          {"self_attn.q_norm", "attn_q_norm"},
          {"self_attn.k_norm", "attn_k_norm"},
          {"mlp.gate_proj", "ffn_gate"},
          {"mlp.up_proj", "ffn_up"},
          {"mlp.gate_up_proj", "ffn_up"},
          {"mlp.down_proj", "ffn_down"},
          {"mlp.gate", "ffn_gate_inp"},
          {"mlp.experts.down_proj", "ffn_down_exps.weight"},
          {"linear_attn.in_proj_qkv", "attn_qkv"},
          {"linear_attn.in_proj_z", "attn_gate"},
          {"linear_attn.in_proj_a", "ssm_alpha"},
          {"linear_attn.in_proj_b", "ssm_beta"},
          {"linear_attn.conv1d", "ssm_conv1d"},
          {"linear_attn.A_log", "ssm_a"},
          {"linear_attn.dt_bias", "ssm_dt.bias"},
          {"linear_attn.norm", "ssm_norm"},
          {"linear_attn.out_proj", "ssm_out"}};
}

}  // namespace

std::vector<Conversion> decoder_tensors(const models::Decoder& model, const GraphHabits& habits) {
  constexpr std::string_view kDeltaNet = "linear_attn.";
  const models::DecoderOptions& options = model.options();
  const NameTable names = decoder_names(options, habits);
  std::vector<Conversion> tensors;
  for (const nn::Parameter& parameter : model.parameters()) {
    const NameParts parts(parameter.name(), options.prefix, "layers.");
    const std::string_view module = parts.module;
    if (module == "mlp.experts.gate_up_proj") {
      tensors.push_back(half_of_experts(parameter, parts.block + "ffn_gate_exps.weight", 0));
      tensors.push_back(half_of_experts(parameter, parts.block + "ffn_up_exps.weight", 1));
      continue;
    }
    Conversion& tensor = tensors.emplace_back(renamed(parameter, parts, names));
    tensor.stays_fp32 = module == "mlp.gate";  // A rounded router would choose other experts.
    if (module.starts_with(kDeltaNet)) {
      adapt_delta_net(tensor, module.substr(kDeltaNet.size()), options.delta_net);
    } else if (module.ends_with("norm")) {
      const float factor = module == "self_attn.q_norm" ? habits.query_factor : 1;
      tensor.change = [factor, offset = options.norm_offset](float value) { return (offset + value) * factor; };
    } else if (habits.rotates_neighbours && (module == "self_attn.q_proj" || module == "self_attn.k_proj")) {
      reorder_outputs(tensor, [size = options.head_size](int64_t index) {
        return index / size * size + index % 2 * (size / 2) + index % size / 2;
      });
    }
  }
  return tensors;
}

std::vector<Conversion> gpt2_tensors(const models::Gpt2& model) {
  const NameTable names{{"wte", "token_embd"},          {"wpe", "position_embd"}, {"ln_f", "output_norm"},
                        {"lm_head", "output"},          {"ln_1", "attn_norm"},    {"attn.c_attn", "attn_qkv"},
                        {"attn.c_proj", "attn_output"}, {"ln_2", "ffn_norm"},     {"mlp.c_fc", "ffn_up"},
                        {"mlp.c_proj", "ffn_down"}};
  std::vector<Conversion> tensors;
  for (const nn::Parameter& parameter : model.parameters()) {
    const NameParts parts(parameter.name(), "transformer.", "h.");
    Conversion& tensor = tensors.emplace_back(renamed(parameter, parts, names));
    tensor.stays_fp32 = parts.module == "wpe";
    tensor.transposed = !parts.block.empty() && tensor.shape.size() == 2;  // Its blocks store [inputs, outputs].
    if (tensor.transposed) std::swap(tensor.shape[0], tensor.shape[1]);
  }
  return tensors;
}

}  // namespace fsdp::gguf
