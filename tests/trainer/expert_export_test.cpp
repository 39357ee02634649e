// Every way of narrowing a mixture of experts gives the same weights, whether they start stacked or apart.
#include "fsdp/models.h"
#include "fsdp/nn.h"
#include "fsdp/tools.h"
#include "sharding/checkpoint/checkpoint.h"
#include "sharding/weight_files.h"
#include "sharding/weights_writer.h"
#include "tests/support/jobs.h"

namespace fsdp::test {
namespace {

/// An expert's matrix is longer than what the writer narrows at once.
const nn::ExpertOptions kExportedExperts{.width = 190, .hidden_width = 180, .experts = 3, .per_token = 1};

/// Returns the weights of a layer that is loaded from `folder` on three ranks.
State loaded_experts(const Path& folder, DType rounded_to) {
  State weights;
  run_jobs(3, [&](Job& job) {
    nn::JobContext context(job);
    const auto layer = nn::make<nn::MixtureOfExperts>(kExportedExperts);
    models::load_weights(layer,
                         {.config = models::ModelSource::preset("gpt-nano").config, .weights = weight_files_in(folder)},
                         {.rounded_to = rounded_to});
    nn::fully_shard(layer, context);
    if (State mine = weights_of(job); job.rank() == 0) weights = std::move(mine);
  });
  return weights;
}

TEST(ExpertExport, RoundsAlikeFromAJobACheckpointAnFp32ModelAndOnLoading) {
  const ScratchFolder folder;
  State exact;
  run_jobs(2, [&](Job& job) {
    nn::JobContext context(job);
    const auto layer = nn::make<nn::MixtureOfExperts>(kExportedExperts);
    nn::fully_shard(layer, context);
    job.export_weights(folder / "fp32");
    job.export_weights(folder / "job", DType::kBFloat16);
    job.save(folder / "checkpoints", 1);
    job.wait_for_save();
    if (State mine = weights_of(job); job.rank() == 0) exact = std::move(mine);
  });
  const ExportOptions narrow{.dtype = DType::kBFloat16};
  make_folder(folder / "checkpoint");
  write_weights(*Checkpoint(folder / "checkpoints" / "step-1").model(), folder / "checkpoint", narrow);
  export_model(folder / "fp32", folder / "model", narrow);

  const std::string expected = file_contents(folder / "job" / kWeightsFile);
  EXPECT_EQ(SafetensorsReader(folder / "job" / kWeightsFile).tensors().at("experts.2.up_proj.weight").shape,
            (Shape{180, 190}));
  EXPECT_TRUE(file_contents(folder / "checkpoint" / kWeightsFile) == expected);
  EXPECT_TRUE(file_contents(folder / "model" / kWeightsFile) == expected);
  EXPECT_TRUE(states_identical(loaded_experts(folder / "fp32", DType::kFloat32), exact));
  EXPECT_TRUE(states_identical(loaded_experts(folder / "fp32", DType::kBFloat16),
                               loaded_experts(folder / "job", DType::kFloat32)));
}

}  // namespace
}  // namespace fsdp::test
