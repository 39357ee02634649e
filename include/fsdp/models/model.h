// The base classes of the library's models, and of any architecture that you write.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "fsdp/models/config.h"
#include "fsdp/nn/delta_net.h"
#include "fsdp/nn/layers.h"
#include "fsdp/nn/loss.h"
#include "fsdp/nn/transformer.h"

namespace fsdp::models {

/// The contents of all that a Hugging Face folder holds beside the weights, by their paths within it.
using ModelFiles = std::map<std::string, std::string>;

/// Where a model's weights come from, as an adapter names its base.
struct Origin {
  std::string name{};    // It is a folder, or an OWNER/NAME on the Hugging Face Hub.
  std::string commit{};  // Only a model from the Hub has one.
  uint64_t sample = 0;   // It hashes the start of each tensor, in fp32. It is 0 if that is not known.
};

/// A model that is mostly a row of like blocks, and that knows how it is best sharded.
class Stack : public nn::Module {
 public:
  const std::vector<nn::Module*>& blocks() const { return blocks_; }
  std::vector<nn::Module*> find_blocks() const override { return blocks_; }

  /// Makes a unit of each block, of each module that asked for one, and of the rest. It is collective.
  virtual void shard(nn::JobContext& context, const nn::ShardOptions& options = {});
  /// Makes shard() leave the last block gathered after forward. Backward needs that block first, and has little to hide
  /// its gather behind.
  void keep_last_block_gathered() { keeps_last_block_ = true; }

  /// An export writes these beside the weights: config.json, and a loaded model's tokenizer.
  ModelFiles files;
  /// Loading sets this, and save_adapter records it.
  Origin origin;

 protected:
  template <class M, class... Args>
  nn::Handle<M> add_block(const std::string& name, const Args&... args) {
    nn::Handle<M> added = add_module<M>(name, args...);
    blocks_.push_back(&*added);
    return added;
  }

  template <class M, class... Args>
  std::vector<nn::Handle<M>> add_blocks(const std::string& name, int64_t count, const Args&... args) {
    std::vector<nn::Handle<M>> added = add_modules<M>(name, count, args...);
    for (const auto& block : added) blocks_.push_back(&*block);
    return added;
  }

  /// Makes shard() give a unit to a module that is large and used once, so that it is not gathered while blocks run.
  void make_own_unit(nn::Module& module) { other_units_.push_back(&module); }

 private:
  std::vector<nn::Module*> blocks_, other_units_;
  bool keeps_last_block_ = false;
};

/// What a language model remembers of the tokens that it has read, so that inference need not read them again.
struct Past {
  struct Layer {
    nn::KvCache attention;
    std::optional<nn::DeltaNetCache> delta_net;  // Unlike keys and values, this state cannot be rewound.
  };

  /// Forgets all but the first `tokens`, or everything if a layer cannot go back.
  void rewind(int64_t tokens);

  int64_t length = 0;
  std::vector<Layer> layers;  // The model adds them.
};

/// A causal language model whose parameters have the names and layouts that they have in transformers.
class LanguageModel : public Stack {
 public:
  /// Turns int32 tokens of [batch, length] into logits of [batch, length, vocabulary].
  nn::Variable forward(const nn::Variable& tokens, const nn::Documents& documents = {}) const;
  /// Returns the sum of the targets' cross-entropies, with the model's penalty for each target. Whole logits never
  /// exist, and only targets get any.
  Loss forward(const nn::Variable& tokens, const nn::Documents& documents, const nn::Targets& targets,
               nn::LossTiming timing = nn::LossTiming::kInForward) const;
  /// Likewise returns each target's cross-entropy, which is minus its log-probability, and has no penalty.
  nn::Variable forward(const nn::Variable& tokens, const nn::Documents& documents, const nn::Targets& targets,
                       nn::EachTarget unreduced) const;
  /// Reads the tokens that follow `past`, adds them to it, and returns the last one's logits, as [batch, 1,
  /// vocabulary]. It needs NoGrad. A Predictor does the bookkeeping.
  nn::Variable forward(const nn::Variable& tokens, Past* past) const;

  virtual int64_t vocabulary() const = 0;
  /// Returns the most tokens that a sequence may have.
  virtual int64_t context() const = 0;
  /// Returns whether a Past of one length still serves when its sequence has grown to another. A model that says no
  /// gets all of the tokens each time, and may ignore the Past.
  virtual bool continues(int64_t /*past_length*/, int64_t /*length*/) const { return false; }

  /// Declares a model of the same shape, for a dry run. It is not sharded, and its weights are random.
  virtual nn::Handle<LanguageModel> twin() const = 0;

  /// Returns the name of the parameter that a file's tensor holds, or nothing if the tensor is to be ignored.
  virtual std::optional<std::string> parameter_name(const std::string& stored) const { return stored; }

 protected:
  struct Hidden {
    Hidden(nn::Variable last) : states(std::move(last)) {}  // NOLINT(google-explicit-constructor)

    nn::Variable states;    // The head reads these, as [batch, length, width].
    nn::Variable penalty;   // If this fp32 scalar is defined, each target's loss has it added.
    Loss::Metrics metrics;  // These scalars describe the batch, and are averaged with the weight of its targets.
  };

  /// No token may see one of another document. `past` is null, except in inference.
  virtual Hidden hidden_states(const nn::Variable& tokens, const nn::Documents& documents, Past* past) const = 0;

  /// Adds the head, which is tied to the embedding or else starts as `init`. An untied head and its embedding are a
  /// unit each. The constructor must call this.
  void add_head(const nn::Handle<nn::Embedding>& embedding, bool tied, Init init, const std::string& name = "lm_head");

 private:
  void check_call(const nn::Variable& tokens, const nn::Documents& documents) const;

  nn::Handle<nn::Linear> head_;
};

/// Gives the logits of what follows a sequence, and computes only for the tokens in which that differs from the last.
/// Its calls are collective, with the same tokens on all ranks.
class Predictor {
 public:
  Predictor(nn::Context& context, nn::Handle<LanguageModel> model) : context_(context), model_(std::move(model)) {}

  /// The model sees no more of the tokens than the last that fit its context.
  std::vector<float> next_logits(std::span<const int32_t> tokens);

 private:
  nn::Context& context_;
  nn::Handle<LanguageModel> model_;
  std::vector<int32_t> read_;  // These are the tokens of `past_`.
  Past past_;
};

/// Returns the part of a config that describes the language model, which is all of it unless the model is multimodal.
Config text_config(const Config& config);

/// Declares the model that the config's model_type selects, with random weights. `dropout` overrides all of the
/// config's dropout probabilities.
nn::Handle<LanguageModel> make_language_model(const Config& config, std::optional<float> dropout = {});

}  // namespace fsdp::models
