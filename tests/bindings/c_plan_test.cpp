#include "fsdp/nn.h"
#include "tests/bindings/toy.h"

namespace fsdp::test {
namespace {

/// Two steps of two passes over three units, without any arithmetic.
fsdp_usage go_through_the_motions(Job& job) {
  std::array<int32_t, 3> units{};
  for (int32_t i = 0; i < 3; ++i) {
    const std::string name = std::to_string(i);
    const std::array<int64_t, 2> shape{301, int64_t{100} * (i + 1)};
    const fsdp_parameter parameter{.name = name.c_str(), .shape = shape.data(), .ndim = 2};
    const fsdp_unit spec{.size = sizeof spec, .name = name.c_str(), .parameters = &parameter, .count = 1};
    job.check(fsdp_add_unit(job.handle(), &spec, &units.at(i), nullptr));
  }
  job.add_optimizer(AdamW{});
  for (int pass = 1; pass <= 4; ++pass) {
    for (const int32_t unit : units) {
      job.check(fsdp_gather(job.handle(), unit, FSDP_FORWARD));
      job.check(fsdp_release(job.handle(), unit));
    }
    for (const int32_t unit : {units[2], units[1], units[0]}) {
      job.check(fsdp_gather(job.handle(), unit, FSDP_BACKWARD));
      job.check(fsdp_release(job.handle(), unit));
      job.check(fsdp_reduce(job.handle(), unit));
    }
    job.check(fsdp_finish_pass(job.handle()));
    if (pass % 2 != 0) continue;
    job.step(1);
    job.zero_grad();
  }
  return job.usage();
}

TEST(CInterface, ADryRunTakesWhatTheRealOneDoes) {
  for (const int32_t offload : {FSDP_OFFLOAD_NONE, FSDP_OFFLOAD_HOST, FSDP_OFFLOAD_DISK}) {
    fsdp_options options = test_options();
    options.offload = offload;
    Job dry(DryRun{size_in()}, options);
    const fsdp_usage planned = go_through_the_motions(dry);
    options.memory_budget = planned.peak_bytes;
    Job real(MPI_COMM_WORLD, options);
    const fsdp_usage used = go_through_the_motions(real);
    EXPECT_EQ(real.peak_bytes(), planned.peak_bytes);
    for (const auto field : {&fsdp_usage::optimizer_bytes, &fsdp_usage::gathered_bytes, &fsdp_usage::host_bytes,
                             &fsdp_usage::disk_bytes}) {
      EXPECT_EQ(used.*field, planned.*field);
    }
    if (rank_in() == 0) {  // It is the root of broadcasts, and the rank that a dry run is.
      EXPECT_EQ(used.sent_bytes, planned.sent_bytes);
    }
    EXPECT_EQ(planned.disk_bytes > 0, offload == FSDP_OFFLOAD_DISK);
  }
}

TEST(CInterface, ADryRunOfModulesCountsTheirActivations) {
  const auto train = [](Job& job) {
    nn::JobContext context(job);
    const auto model =
        nn::make<nn::Sequential>(nn::make<nn::Linear>(30, 500), nn::make<nn::Gelu>(), nn::make<nn::Linear>(500, 3));
    nn::fully_shard(model, context);
    job.add_optimizer(Sgd{});
    for (int step = 0; step < 2; ++step) {
      nn::sum(model(nn::Variable(context, std::vector<float>(3000), {100, 30}))).backward();
      job.step();
      job.zero_grad();
    }
    return job.usage();
  };
  Job dry(DryRun{size_in()}, test_options());
  Job real(MPI_COMM_WORLD, test_options());
  const fsdp_usage planned = train(dry);
  EXPECT_GT(planned.activation_bytes, 2 * 100 * 500 * 4);
  EXPECT_EQ(train(real).peak_bytes, planned.peak_bytes);
}

TEST(CInterface, ADryRunHasNoValuesAndShowsThatABudgetIsShort) {
  Job dry(DryRun{512, 64}, {.device = {kDLCUDA, -1}});
  const int64_t peak = go_through_the_motions(dry).peak_bytes;
  EXPECT_EQ(fsdp_export(dry.handle(), "nowhere", FSDP_FP32), FSDP_ERROR);
  EXPECT_TRUE(std::string_view(fsdp_error(dry.handle())).starts_with("a dry run has no values"));

  Job tight(DryRun{512, 64}, {.device = {kDLCUDA, -1}, .memory_budget = peak / 2});
  EXPECT_THROW(go_through_the_motions(tight), OutOfMemory);
  EXPECT_NE(std::string_view(fsdp_error(tight.handle())).find("in the budget of"), std::string_view::npos);
  EXPECT_THROW(Job(DryRun{0}), Error);
}

}  // namespace
}  // namespace fsdp::test
