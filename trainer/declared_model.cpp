#include "trainer/declared_model.h"

#include "collectives/agreement.h"
#include "hub/download/fetch.h"
#include "io/hub_cache.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "trainer/image_model.h"
#include "trainer/text_model.h"

namespace fsdp::trainer {

models::ModelSource find_source(const JobState& job, const std::string& name, models::Needs needs,
                                const std::string& commit) {
  models::ModelSource source =
      hub::find_together(job, name, {.needs = needs, .check = models::require_supported}, commit);
  require(source.hub_name.empty() || present(source.folder / models::kConfigFile),
          "the Hugging Face cache has a tokenizer for {}, but no {}. Download it with: {}", name, models::kConfigFile,
          download_command(name));
  if (const auto trained = source.folder.empty() ? models::trained_namesake(name) : std::nullopt) {
    job.log().warn(fmt::format("--model {} is a preset with RANDOM weights{}. For the trained model, give --model {}",
                               name, models::is_image_model(source.config) ? "" : " and no tokenizer", *trained));
  }
  return source;
}

std::unique_ptr<DeclaredModel> DeclaredModel::find(const JobState& job, const Inputs& inputs, models::Needs needs,
                                                   const std::string& commit) {
  require(inputs.val_fraction >= 0 && inputs.val_fraction < 1, "--val-fraction is {}. Give at least 0 and less than 1",
          inputs.val_fraction);
  require(inputs.val_data.empty() || inputs.val_fraction == 0,
          "--val-data and --val-fraction contradict each other. Give one of them");
  require(!inputs.data.empty() || (inputs.val_data.empty() && inputs.val_fraction == 0),
          "validation can be planned only with the data. Add --data, or leave it out");
  require(inputs.seq_len.value_or(1) >= 1 && inputs.images.size.value_or(1) >= 1,
          "--seq-len and --image-size must be 1 or more. Give such a number, or leave them out");
  models::ModelSource source = find_source(job, inputs.model, needs, commit);
  require(!models::is_image_model(source.config) || (!inputs.dpo_beta && !source.adapter),
          "{} is an image model, which takes no --dpo-beta and no adapter. Give a language model", inputs.model);
  if (models::is_image_model(source.config)) return std::make_unique<ImageModel>(std::move(source), inputs);
  return std::make_unique<TextModel>(std::move(source), inputs, job.log());
}

StartingWeights DeclaredModel::starting_weights() const {
  if (!source.is_pretrained()) return StartingWeights::kRandom;
  return models::is_image_model(source.config) ? StartingWeights::kImageModel : StartingWeights::kLanguageModel;
}

void DeclaredModel::require_same_on_all_ranks(const JobState& job) const {
  const std::string config = source.config.json();
  std::string stored;
  for (const Path& path : source.weights) {
    stored += (stored.empty() ? "" : ", ") + fingerprint(File(path, File::Mode::kRead).map().bytes());
  }
  if (source.adapter) stored += fmt::format(", with the adapter {:016x}", source.adapter->hash);
  require_agreement(job.host(), "the model's config", fingerprint(std::as_bytes(std::span(config))));
  require_agreement(job.host(), "the model's weights", stored.empty() ? "none" : stored);
}

void DeclaredModel::check_weights(const nn::Module& model, models::WeightOptions options) {
  weight_options_ = std::move(options);
  if (!source.weights.empty()) models::check_weights(model, source, weight_options_);
}

void DeclaredModel::load_weights(DType rounded_to) const {
  models::WeightOptions options = weight_options_;
  options.rounded_to = rounded_to;
  if (!source.weights.empty()) models::load_weights(model(), source, options);
}

}  // namespace fsdp::trainer
