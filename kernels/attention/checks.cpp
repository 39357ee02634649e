#include "kernels/attention/attention.h"
#include "kernels/attention/calls.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

/// One use of attention. Together they take each of a GPU's paths.
struct AttentionCase {
  k::DropoutMask dropout;
  int64_t group_size = 1;  // Above 1, queries, keys and values are separate tensors, as in Llama.
  bool causal = true;
  bool window = false;       // A quarter of the length, with a scale that is not the default.
  bool documents = false;    // The host does not know their lengths.
  bool records = false;      // All the tokens are one row of documents, whose lengths it knows.
  int64_t missing_keys = 0;  // With fewer keys than queries, a GPU has to mask its padding.
};

Shape attention_rows(const Bench& b, const AttentionCase& use, int64_t times) {
  const Shape shape = sequences(b, times);
  return use.records ? Shape{1, shape.rows(), shape.columns()} : shape;
}

/// Makes inputs with Bench::random, or their gradients with Bench::zeros.
template <class Make>
std::vector<Tensor> attention_tensors(Bench& b, const AttentionCase& use, Make make) {
  if (use.group_size == 1) return {make(attention_rows(b, use, 3))};
  const Shape keys =
      attention_rows(b, use, 1).with(1, std::max<int64_t>(attention_rows(b, use, 1)[1] - use.missing_keys, 1));
  return {make(attention_rows(b, use, use.group_size)), make(keys), make(keys)};
}

k::Qkv as_qkv(const std::vector<Tensor>& tensors) {
  return tensors.size() == 1 ? k::Qkv(tensors[0]) : k::Qkv(tensors[0], tensors[1], tensors[2]);
}

k::AttentionSettings attention_settings(Bench& b, const AttentionCase& use) {
  const Shape shape = attention_rows(b, use, 1);
  k::AttentionSettings settings{.dropout = use.dropout, .causal = use.causal};
  if (use.window) {
    settings.window = shape[1] / 4 + 1;
    settings.scale = 0.1F;
  }
  if (use.documents) {
    std::vector<int32_t> ids(shape.rows());
    for (size_t token = 0; token < ids.size(); ++token) ids[token] = static_cast<int32_t>(token / (shape[1] / 3 + 1));
    settings.documents = to_device(b.backend.device(), ids, {shape[0], shape[1]});
  }
  if (use.records) {
    const int64_t most = sequences(b, 1)[1];
    std::vector<int32_t> ids;
    for (int32_t id = 0; std::ssize(ids) < shape[1]; ++id) {
      settings.document_lengths.push_back(std::min(1 + (id + 1) * int64_t{389} % most, shape[1] - std::ssize(ids)));
      ids.resize(ids.size() + settings.document_lengths.back(), id);
    }
    settings.documents = to_device(b.backend.device(), ids, {1, shape[1]});
  }
  return settings;
}

Operation attention(Bench& b, const AttentionCase& use) {
  const auto in = attention_tensors(b, use, [&](const Shape& shape) { return b.random(shape); });
  const k::AttentionSettings settings = attention_settings(b, use);
  const Tensor y = b.zeros(attention_rows(b, use, use.group_size));
  const k::call::AttentionShape shape{.batch = y.shape()[0],
                                      .queries = y.shape()[1],
                                      .keys = in.back().shape()[1],
                                      .heads = y.shape()[2] / kHeadSize,
                                      .head_size = kHeadSize,
                                      .causal = use.causal,
                                      .window = settings.window.value_or(0)};
  const Tensor log_sum_exp = b.floats({shape.batch, shape.heads, shape.queries});
  const auto enqueue = [=, &b] { k::attention(b.backend, y, log_sum_exp, as_qkv(in), settings); };
  const k::call::AttentionInputs sizes{.shape = shape, .document_lengths = settings.document_lengths};
  return {enqueue, {y, log_sum_exp}, in, 2 * sizes.matmul_flops()};
}

Operation attention_backward(Bench& b, const AttentionCase& use) {
  const Operation forward = done(attention(b, use));
  const k::AttentionSettings settings = attention_settings(b, use);
  const Tensor dy = b.random(forward.outputs[0].shape());
  const auto out = attention_tensors(b, use, [&](const Shape& shape) { return b.zeros(shape); });
  const auto enqueue = [=, &b] {
    k::attention_backward(b.backend, as_qkv(out), dy, forward.outputs[0], forward.outputs[1], as_qkv(forward.inputs),
                          settings);
  };
  return {enqueue, out, {}, 2.5 * forward.flops};
}

/// One query to a sequence, as in generation.
Operation attention_decoding(Bench& b) {
  const Shape queries = sequences(b, 2).with(1, 1);
  const k::Qkv qkv(b.random(queries), b.random(sequences(b, 1)), b.random(sequences(b, 1)));
  const Tensor y = b.zeros(queries);
  const Tensor log_sum_exp = b.floats({queries[0], queries[2] / kHeadSize, 1});
  return {[=, &b] { k::attention(b.backend, y, log_sum_exp, qkv, {}); }, {y, log_sum_exp}, {qkv.q, qkv.k, qkv.v}};
}

}  // namespace

std::vector<Check> attention_checks() {
  std::vector<Check> checks{{"attention, decoding", attention_decoding}};
  const auto add = [&](std::string_view forward, std::string_view backward, const AttentionCase& use) {
    checks.push_back({forward, [use](Bench& b) { return attention(b, use); }});
    checks.push_back({backward, [use](Bench& b) { return attention_backward(b, use); }});
  };
  add("attention", "attention backward", {});
  add("attention, dropout", "attention backward, dropout", {.dropout = kMask});
  add("attention, grouped", "attention backward, grouped", {.group_size = 2});
  add("attention, window", "attention backward, window", {.window = true});
  add("attention, cross", "attention backward, cross", {.group_size = 2, .causal = false, .missing_keys = 3});
  add("attention, ids", "attention backward, ids", {.documents = true});
  add("attention, records", "attention backward, records", {.records = true});
  add("attention, GQA records", "attention backward, GQA records", {.group_size = 2, .records = true});
  return checks;
}

}  // namespace fsdp::selftest
