#include "trainer/commands/workloads.h"

#include "runtime/check.h"
#include "runtime/format.h"
#include "runtime/hash.h"
#include "trainer/commands/image_model.h"
#include "trainer/commands/text_model.h"
#include "trainer/regression_task.h"
#include "trainer/text_task.h"

namespace fsdp::trainer {
namespace {

constexpr int64_t kSamples = 1024;

std::unique_ptr<PlannableTask> make_mlp_task(const Workload& workload, const StepOptions& options,
                                             const Rank& /*rank*/) {
  refuse_image_options(options.images, workload.name);
  require(!options.seq_len && !options.dropout,
          "mlp has no sequences and no dropout. Leave out --seq-len and --dropout");
  const models::MlpOptions shape;
  return std::make_unique<RandomRegressionTask>(nn::make<models::Mlp>(shape), shape,
                                                options.param_dtype.value_or(DType::kFloat32), kSamples, options.seed);
}

std::unique_ptr<PlannableTask> make_language_task(const Workload& workload, const StepOptions& options,
                                                  const Rank& rank) {
  refuse_image_options(options.images, workload.name);
  const TextModel declared(models::ModelSource::preset(workload.name), rank.log(), options.dropout);
  const int64_t length = options.seq_len.value_or(workload.size);
  std::vector<int32_t> tokens(kSamples * std::min(length, declared.model->context()) + 1);
  for (size_t i = 0; i < tokens.size(); ++i) {
    tokens[i] = static_cast<int32_t>(derive_key(options.seed, i) % declared.model->vocabulary());
  }
  return std::make_unique<NextTokenTask>(declared.model, TokenStream(std::move(tokens), "random data"), length);
}

std::unique_ptr<PlannableTask> make_image_task(const Workload& workload, const StepOptions& options, const Rank& rank) {
  constexpr int32_t kClasses = 10;
  constexpr int64_t kDistinctImages = 64;
  const int64_t side = options.images.size.value_or(workload.size);
  const ImageShape shape{side, side, 3};
  std::vector<uint64_t> noise(kDistinctImages * shape.numel() / sizeof(uint64_t));
  for (size_t i = 0; i < noise.size(); ++i) noise[i] = derive_key(options.seed, i);
  ImageSet images{.name = "random data", .store = make_packed_store(shape, SharedBytes::adopt(std::move(noise)))};
  for (int32_t label = 0; label < kClasses; ++label) images.classes.push_back(std::to_string(label));
  for (int32_t i = 0; i < kSamples; ++i) images.entries.push_back({i % kDistinctImages, i % kClasses});

  return ImageModel(models::ModelSource::preset(workload.name)).train_on(std::move(images), options, rank);
}

constexpr std::array<Workload, 7> kWorkloads{{{"mlp", make_mlp_task, "samples", 32, 0},
                                              {"gpt-nano", make_language_task, "tokens", 6, 64},
                                              {"gpt-mini", make_language_task, "tokens", 4, 256},
                                              {"gpt2", make_language_task, "tokens", 4, 64},
                                              {"gpt2-gpu", make_language_task, "tokens", 32, 1024, DType::kBFloat16},
                                              {"gpt2-xl-gpu", make_language_task, "tokens", 8, 1024, DType::kBFloat16},
                                              {"resnet18", make_image_task, "images", 16, 64}}};

}  // namespace

std::vector<std::string_view> workload_names() {
  std::vector<std::string_view> names(kWorkloads.size());
  std::ranges::transform(kWorkloads, names.begin(), &Workload::name);
  return names;
}

const Workload& find_workload(std::string_view name) {
  const auto* workload = std::ranges::find(kWorkloads, name, &Workload::name);
  if (workload == kWorkloads.end())
    fail("there is no workload {}. Choose from {}", quote(name), format_list(workload_names()));
  return *workload;
}

}  // namespace fsdp::trainer
