#include "trainer/tools/inference.h"

#include "fsdp/core/format.h"
#include "fsdp/tools.h"
#include "runtime/check.h"
#include "trainer/settings.h"

namespace fsdp {
namespace trainer {
namespace {

/// Returns what a rank's shards take: the fp32 master weights, and their copy in any other dtype.
int64_t shard_bytes(int64_t numel, DType dtype) {
  return numel * (size_of(DType::kFloat32) + (dtype == DType::kFloat32 ? 0 : size_of(dtype)));
}

/// Whether a rank's shards leave a GPU enough for the rest.
bool shards_fit(int64_t numel, DType dtype, const std::optional<GpuShare>& gpu) {
  return !gpu || shard_bytes(numel, dtype) <= gpu->total_bytes / 4 * 3;
}

/// The default is that of training, unless only fp32, which needs no second copy, lets the weights stay on the GPU.
DType choose_inference_dtype(std::optional<DType> wanted, int64_t numel, const std::optional<GpuShare>& gpu,
                             const Logger& log) {
  if (!wanted && !shards_fit(numel, DType::kBFloat16, gpu) && shards_fit(numel, DType::kFloat32, gpu)) {
    log.warn(
        "computing in fp32, which is several times slower, since a bf16 copy of the weights would nearly fill the GPU. "
        "More GPUs would make room");
    return DType::kFloat32;
  }
  return choose_param_dtype(wanted, gpu, log);
}

}  // namespace

void load_for_inference(nn::JobContext& context, const DeclaredModel& declared, std::optional<DType> param_dtype,
                        uint64_t seed) {
  JobState& job = JobAccess::state(context.job());
  if (declared.source.weights.empty()) {
    job.log().warn(fmt::format("{} comes with no weights, so they are random", declared.source.config.origin()));
  }
  const int64_t parameters = count_parameters(declared.model());
  const int64_t numel = parameters / job.topology().size;
  const std::optional<GpuShare> gpu = least_gpu_share(job);
  const DType dtype = choose_inference_dtype(param_dtype, numel, gpu, job.log());
  const bool offloads = !shards_fit(numel, dtype, gpu);
  if (offloads) {
    job.log().warn(
        "the weights stay in host memory, which is slow, since they would nearly fill the GPU. More GPUs would make "
        "room");
  }
  if (!gpu || offloads) {
    require_host_memory(job, shard_bytes(numel, dtype),
                        format_count(static_cast<double>(parameters)) + " parameters need",
                        "Use more machines or a smaller model");
  }
  EngineOptions options = job.engine_options();
  options.seed = seed;
  options.shared_shards = !gpu;  // Otherwise each token of a generated text would gather the whole model.
  if (offloads && options.offload.to == Offload::kNone) options.offload.to = Offload::kHost;
  job.configure(options);
  declared.require_same_on_all_ranks(job);
  declared.load_weights(/*rounded_to=*/dtype);
  dynamic_cast<models::Stack&>(declared.model()).shard(context, {.precision = {.parameters = dtype}});
  declared.model().eval();
}

}  // namespace trainer

Evaluation evaluate(Job& job, const Inputs& inputs, const EvalOptions& options) {
  require(inputs.val_data.empty() && inputs.val_fraction == 0 && !inputs.dropout && !inputs.images.random_crop &&
              !inputs.images.random_flip,
          "evaluation takes no validation data, dropout or augmentation. Leave those out");
  require(options.micro_batch.value_or(1) >= 1, "--micro-batch is {}. Give 1 or more", options.micro_batch.value_or(1));
  const JobState& state = JobAccess::state(job);
  nn::JobContext context(job);
  const auto declared = trainer::DeclaredModel::find(state, inputs);
  const trainer::Task task = declared->open_for_evaluation(state);
  trainer::load_for_inference(context, *declared, options.param_dtype);
  return trainer::evaluate(context, task.objective, *task.training,
                           options.micro_batch.value_or(trainer::usual_micro_batch(task.objective, *task.training)));
}

}  // namespace fsdp
