// Trains a small Llama on the bytes of a text, with an operation and an optimizer of its own.
//
//     mpirun -np 2 llama_lion TEXT OUT [LR [STOP_AFTER [OFFLOAD_DIR]]]
//
// Stop it with Ctrl-C or STOP_AFTER, and start it again on any number of ranks: it ends with the same bytes.
#include <fsdp/nn.h>
#include <fsdp/trainer.h>

#include <array>
#include <cstdio>
#include <string>

namespace nn = fsdp::nn;
using nn::Variable;

namespace {

constexpr int64_t kVocabulary = 256, kWidth = 64, kHidden = 176, kLayers = 2;
constexpr int64_t kHeads = 4, kKeyHeads = 2, kHeadSize = kWidth / kHeads;

// Squeezes the logits into (-cap, cap). Its backward needs only the result, so the logits are not kept.
Variable soft_cap(const Variable& logits, float cap) {
  const auto forward = [&](nn::Variables& saved) { return saved.emplace_back(cap * tanh(logits / cap)); };
  const auto backward = [cap](const Variable& dy, const nn::Variables& saved) {
    return nn::Variables{dy * (1 - square(saved[0] / cap))};
  };
  return nn::custom_op("soft_cap", {logits}, forward, backward);
}

// The job shards, offloads, plans and saves the state that kState names.
struct Lion {
  static constexpr const char* kName = "Lion";
  static constexpr std::array kState{"exp_avg"};
  double lr = 1e-4, beta1 = 0.9, beta2 = 0.99, weight_decay = 0;

  void update(nn::ParameterUpdate& p) const {
    Variable& momentum = p.state("exp_avg");
    p.weight = (1 - lr * weight_decay) * p.weight - lr * sign(beta1 * momentum + (1 - beta1) * p.grad);
    momentum = beta2 * momentum + (1 - beta2) * p.grad;
  }
};

struct Block : nn::Module {
  nn::Handle<nn::RmsNorm> attention_norm = add_module<nn::RmsNorm>("attention_norm", kWidth);
  nn::Handle<nn::Linear> query = linear("query", kWidth, kWidth);
  nn::Handle<nn::Linear> key = linear("key", kWidth, kKeyHeads* kHeadSize);
  nn::Handle<nn::Linear> value = linear("value", kWidth, kKeyHeads* kHeadSize);
  nn::Handle<nn::Linear> out = linear("out", kWidth, kWidth);
  nn::Handle<nn::RmsNorm> mlp_norm = add_module<nn::RmsNorm>("mlp_norm", kWidth);
  nn::Handle<nn::Linear> gate = linear("gate", kWidth, kHidden);
  nn::Handle<nn::Linear> up = linear("up", kWidth, kHidden);
  nn::Handle<nn::Linear> down = linear("down", kHidden, kWidth);

  Variable forward(const Variable& input, const nn::RopeAngles& angles) const {
    const Variable h = attention_norm(input);
    const Variable q = nn::rope(query(h), angles), k = nn::rope(key(h), angles);
    const Variable x = input + out(nn::attention(q, k, value(h), {.heads = kHeads}));
    const Variable m = mlp_norm(x), g = gate(m);
    return x + down(nn::swiglu(g, up(m)));
  }

  nn::Handle<nn::Linear> linear(const std::string& name, int64_t inputs, int64_t outputs) {
    return add_module<nn::Linear>(name, inputs, outputs, nn::LinearOptions{.bias = false});
  }
};

// The trainer makes a unit of each numbered module, here "layers.0" and "layers.1", and one of the rest.
struct Llama : nn::Module {
  nn::Handle<nn::Embedding> embedding =
      add_module<nn::Embedding>("embedding", kVocabulary, kWidth, fsdp::Init::normal(0.1F));
  std::vector<nn::Handle<Block>> layers = add_modules<Block>("layers", kLayers);
  nn::Handle<nn::RmsNorm> norm = add_module<nn::RmsNorm>("norm", kWidth);
  nn::RopeTable positions{kHeadSize};

  Variable forward(const Variable& tokens) const {
    const nn::RopeAngles angles = positions.angles(tokens.context(), tokens.shape()[1]);
    Variable x = embedding(tokens);
    for (const auto& layer : layers) x = layer(x, angles);
    return soft_cap(nn::linear(norm(x), embedding->weight), 5);
  }
};

void train(const std::vector<std::string>& arguments) {
  fsdp::TrainOptions options{
      .out = arguments[1],
      .resume = true,
      .steps = 20,
      .global_batch = 16,
      .micro_batch = 3,  // With a fixed micro-batch, the result does not depend on the number of ranks.
      .optimizer = Lion{.lr = arguments.size() > 2 ? std::stod(arguments[2]) : 3e-3, .weight_decay = 0.1},
      .warmup = 2};
  if (arguments.size() > 3) options.stop_after = std::stoll(arguments[3]);
  if (arguments.size() > 4) {
    options.offload = fsdp::Offload::kDisk;
    options.offload_dir = arguments[4];
  }

  fsdp::Job job;
  const auto text = fsdp::data::open_text(job, {arguments[0]}, fsdp::Tokenizer::bytes(), {.seq_len = 64});
  fsdp::Trainer(job, nn::make<Llama>, *text, fsdp::CrossEntropy(), options).run();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc < 3) throw fsdp::Error("give TEXT OUT [LR [STOP_AFTER [OFFLOAD_DIR]]]");
    train({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
