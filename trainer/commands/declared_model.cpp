#include "trainer/commands/declared_model.h"

#include <fmt/core.h>

#include "collectives/agreement.h"
#include "runtime/check.h"
#include "runtime/format.h"
#include "runtime/hash.h"
#include "trainer/commands/image_model.h"
#include "trainer/commands/text_model.h"

namespace fsdp::trainer {
namespace {

/// What a rank's shards take: the fp32 master weights, and their copy in any other dtype.
int64_t shard_bytes(int64_t parameters, const Rank& rank, DType dtype) {
  return parameters / rank.host().size() * (size_of(DType::kFloat32) + (dtype == DType::kFloat32 ? 0 : size_of(dtype)));
}

/// Whether a rank's shards leave a GPU enough for the rest.
bool shards_fit(int64_t parameters, const Rank& rank, DType dtype, const std::optional<GpuShare>& gpu) {
  return !gpu || shard_bytes(parameters, rank, dtype) <= gpu->total_bytes / 4 * 3;
}

/// The default is that of training, unless only fp32, which needs no second copy, lets the weights stay on the GPU.
DType choose_inference_dtype(std::optional<DType> wanted, int64_t parameters, const Rank& rank,
                             const std::optional<GpuShare>& gpu) {
  if (!wanted && !shards_fit(parameters, rank, DType::kBFloat16, gpu) &&
      shards_fit(parameters, rank, DType::kFloat32, gpu)) {
    rank.log().warn(
        "computing in fp32, which is several times slower, since a bf16 copy of the weights would nearly fill the GPU. "
        "More GPUs would make room");
    return DType::kFloat32;
  }
  return choose_param_dtype(wanted, gpu, rank.log());
}

}  // namespace

void Tasks::check(const TrainOptions& options) const {
  require(options.eval_every == 0 || validation,
          "--eval-every has no data to validate on. Add --val-data or --val-fraction");
}

void warn_of_trained_namesake(const models::ModelSource& source, const Logger& log) {
  const std::string& name = source.config.origin();
  const std::optional<std::string_view> trained = source.folder.empty() ? models::trained_namesake(name) : std::nullopt;
  if (!trained) return;
  log.warn(fmt::format("--model {} is a preset with RANDOM weights{}. For the trained model, give --model {}", name,
                       models::is_image_model(source.config) ? "" : " and no tokenizer", *trained));
}

std::unique_ptr<DeclaredModel> DeclaredModel::find(const std::string& name, const Logger& log,
                                                   std::optional<float> dropout) {
  models::ModelSource source = models::ModelSource::find(name);
  warn_of_trained_namesake(source, log);
  if (models::is_image_model(source.config)) return std::make_unique<ImageModel>(std::move(source));
  return std::make_unique<TextModel>(std::move(source), log, dropout);
}

void DeclaredModel::open_weights(const models::WeightOptions& options) {
  if (!source.weights.empty()) models::check_weights(stack(), source, weights.emplace(options));
}

void DeclaredModel::load(Rank& rank, const nn::ShardOptions& options, DType rounded_to) const {
  const std::string config = source.config.json();
  std::string stored;
  for (const Path& path : source.weights)
    stored += (stored.empty() ? "" : ", ") + fingerprint(File(path, File::Mode::kRead).map().bytes());
  require_agreement(rank.host(), "the model's config", fingerprint(std::as_bytes(std::span(config))));
  require_agreement(rank.host(), "the model's weights", stored.empty() ? "none" : stored);
  if (std::optional<models::WeightOptions> reading = weights) {
    reading->rounded_to = rounded_to;
    models::load_weights(stack(), source, *reading);
  }
  stack().shard(rank.context(), options);
}

void DeclaredModel::load_for_inference(Rank& rank, std::optional<DType> param_dtype, uint64_t seed) const {
  if (!weights) rank.log().warn(fmt::format("{} comes with no weights, so they are random", source.config.origin()));
  const int64_t parameters = count_parameters(stack());
  const std::optional<GpuShare> gpu = rank.least_gpu_share();
  const DType dtype = choose_inference_dtype(param_dtype, parameters, rank, gpu);
  const bool offloads = !shards_fit(parameters, rank, dtype, gpu);
  if (offloads) {
    rank.log().warn(
        "the weights stay in host memory, which is slow, since they would nearly fill the GPU. More GPUs would make "
        "room");
  }
  if (!gpu || offloads) {
    rank.require_memory(shard_bytes(parameters, rank, dtype),
                        format_count(static_cast<double>(parameters)) + " parameters need",
                        "Use more machines or a smaller model");
  }
  rank.start({.seed = seed, .offload = {.to = offloads ? Offload::kHost : Offload::kNone}});
  load(rank, {.precision = {.parameters = dtype}}, /*rounded_to=*/dtype);
  stack().eval();
}

}  // namespace fsdp::trainer
