#include "trainer/commands/declared_model.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "collectives/agreement.h"
#include "runtime/check.h"
#include "runtime/format.h"
#include "runtime/hash.h"
#include "trainer/commands/image_model.h"
#include "trainer/commands/text_model.h"

namespace fsdp::trainer {

void Tasks::check(const TrainOptions& options) const {
  require(options.eval_every == 0 || validation,
          "--eval-every has no data to validate on. Add --val-data or --val-fraction");
}

std::unique_ptr<DeclaredModel> DeclaredModel::find(const std::string& name, const Logger& log,
                                                   std::optional<float> dropout) {
  models::ModelSource source = models::ModelSource::find(name);
  if (models::is_image_model(source.config)) return std::make_unique<ImageModel>(std::move(source));
  return std::make_unique<TextModel>(std::move(source), log, dropout);
}

void DeclaredModel::load(Rank& rank, const nn::ShardOptions& options) const {
  const std::string config = source.config.json().dump();
  std::string stored;
  for (const Path& path : source.weights)
    stored += (stored.empty() ? "" : ", ") + fingerprint(File(path, File::Mode::kRead).map().bytes());
  require_agreement(rank.host(), "the model's config", fingerprint(std::as_bytes(std::span(config))));
  require_agreement(rank.host(), "the model's weights", stored.empty() ? "none" : stored);
  stack().shard(rank.context(), options);
  if (weights) weights->load(rank.context().engine());
}

int64_t DeclaredModel::weight_bytes_per_rank(const Rank& rank, DType param_dtype) const {
  const int64_t copy = param_dtype == DType::kFloat32 ? 0 : size_of(param_dtype);
  return count_parameters(stack()) / rank.host().size() * (size_of(DType::kFloat32) + copy);
}

void DeclaredModel::load_for_inference(Rank& rank, DType param_dtype, uint64_t seed) const {
  if (!weights) rank.log().warn(fmt::format("{} comes with no weights, so they are random", source.config.origin()));
  const int64_t parameters = count_parameters(stack());
  if (rank.device().space() == Space::kHost) {
    rank.require_memory(weight_bytes_per_rank(rank, param_dtype),
                        format_count(static_cast<double>(parameters)) + " parameters need",
                        "Use more machines or a smaller model");
  }
  rank.start({.seed = seed});
  load(rank, {.precision = {.parameters = param_dtype}});
  stack().eval();
}

}  // namespace fsdp::trainer
