#include "tests/models/llama_reference.h"

#include <cmath>
#include <complex>
#include <numeric>

namespace fsdp::test {
namespace {

using Row = std::vector<double>;

double inner_product(const double* a, const double* b, int64_t count) {
  return std::inner_product(a, a + count, b, 0.0);
}

/// One position at a time, with the keys and values of those before.
class Decoder {
 public:
  Decoder(const models::DecoderOptions& options, const ExactState& weights)
      : options_(options), weights_(weights), keys_(options.layers), values_(options.layers) {}

  Row logits_after(int32_t token) {
    const auto embedding = weights_.at("model.embed_tokens.weight").begin() + token * options_.width;
    Row x(embedding, embedding + options_.width);
    const auto add = [&](const Row& more) { std::transform(x.begin(), x.end(), more.begin(), x.begin(), std::plus()); };
    for (int64_t layer = 0; layer < options_.layers; ++layer) {
      const std::string block = "model.layers." + std::to_string(layer) + ".";
      add(attend(block + "self_attn.", layer, normalize(block + "input_layernorm", x)));
      add(feed_forward(block + "mlp.", normalize(block + "post_attention_layernorm", x)));
    }
    return project(options_.tied_head ? "model.embed_tokens" : "lm_head", normalize("model.norm", x), false);
  }

 private:
  Row project(const std::string& name, const Row& x, bool bias) const {
    const Row& weight = weights_.at(name + ".weight");
    Row y = bias ? weights_.at(name + ".bias") : Row(weight.size() / x.size());
    for (size_t i = 0; i < y.size(); ++i) y[i] += inner_product(&weight[i * x.size()], x.data(), std::ssize(x));
    return y;
  }

  Row normalize(const std::string& name, Row x) const {
    const double mean_square = inner_product(x.data(), x.data(), options_.width) / static_cast<double>(options_.width);
    const Row& weight = weights_.at(name + ".weight");
    for (size_t i = 0; i < x.size(); ++i) x[i] *= weight[i] / std::sqrt(mean_square + options_.norm_epsilon);
    return x;
  }

  Row rotate(Row heads, size_t position) const {
    const int64_t half = options_.head_size / 2;
    for (int64_t head = 0; head < std::ssize(heads); head += 2 * half) {
      for (int64_t i = 0; i < half; ++i) {
        const double slowness = std::pow(options_.rope.theta, static_cast<double>(i) / static_cast<double>(half));
        const auto turned = std::complex(heads[head + i], heads[head + half + i]) *
                            std::polar(1.0, static_cast<double>(position) / slowness);
        heads[head + i] = turned.real();
        heads[head + half + i] = turned.imag();
      }
    }
    return heads;
  }

  Row attend(const std::string& name, int64_t layer, const Row& x) {
    const size_t position = keys_[layer].size();
    const Row query = rotate(project(name + "q_proj", x, options_.qkv_bias), position);
    keys_[layer].push_back(rotate(project(name + "k_proj", x, options_.qkv_bias), position));
    values_[layer].push_back(project(name + "v_proj", x, options_.qkv_bias));
    const int64_t size = options_.head_size;
    Row mixed(query.size());
    for (int64_t head = 0; head < options_.heads; ++head) {
      const int64_t shared = head * options_.key_value_heads / options_.heads * size;
      Row odds;
      for (const Row& key : keys_[layer])
        odds.push_back(std::exp(inner_product(&query[head * size], &key[shared], size) / std::sqrt(size)));
      const double total = std::accumulate(odds.begin(), odds.end(), 0.0);
      for (size_t seen = 0; seen <= position; ++seen) {
        for (int64_t i = 0; i < size; ++i)
          mixed[head * size + i] += odds[seen] / total * values_[layer][seen][shared + i];
      }
    }
    return project(name + "o_proj", mixed, options_.output_bias);
  }

  Row feed_forward(const std::string& name, const Row& x) const {
    const Row gate = project(name + "gate_proj", x, options_.mlp_bias);
    Row hidden = project(name + "up_proj", x, options_.mlp_bias);
    for (size_t i = 0; i < gate.size(); ++i) hidden[i] *= gate[i] / (1 + std::exp(-gate[i]));
    return project(name + "down_proj", hidden, options_.mlp_bias);
  }

  const models::DecoderOptions& options_;
  const ExactState& weights_;
  std::vector<std::vector<Row>> keys_, values_;
};

}  // namespace

double llama_reference_loss(const models::DecoderOptions& options, const ExactState& weights,
                            std::span<const int32_t> tokens) {
  Decoder decoder(options, weights);
  double loss = 0;
  for (size_t position = 0; position + 1 < tokens.size(); ++position) {
    const Row logits = decoder.logits_after(tokens[position]);
    double total = 0;
    for (const double logit : logits) total += std::exp(logit);
    loss += std::log(total) - logits[tokens[position + 1]];
  }
  return loss;
}

}  // namespace fsdp::test
