// What a loop of one's own does around fsdp::nn: resuming with dropout, unfreezing, averaging, and going wrong.
#include <cmath>

#include "fsdp/job.h"
#include "fsdp/nn.h"
#include "tests/support/jobs.h"

namespace fsdp::test {
namespace {

constexpr int64_t kLoopWidth = 19;

struct LoopNet : nn::Module {
  nn::Handle<nn::Linear> body = add_module<nn::Linear>("body", kLoopWidth, kLoopWidth);
  nn::Handle<nn::Dropout> dropout = add_module<nn::Dropout>("dropout", 0.25F);
  nn::Handle<nn::Linear> head = add_module<nn::Linear>("head", kLoopWidth, 3);
  nn::Buffer gain = add_buffer("gain", {kLoopWidth}, {1.001});

  nn::Variable forward(const nn::Variable& x) const { return head(dropout(nn::gelu(body(x))) * gain); }
};

struct OwnLoop {
  explicit OwnLoop(Job& its_job, Precision precision = {}, bool frozen_body = false) : job(its_job) {
    if (frozen_body) net->body->weight.freeze();
    nn::fully_shard(net->body, context, {.precision = precision});
    nn::fully_shard(net, context, {.precision = precision});
  }

  nn::Variable loss(int64_t batch) {
    const nn::Variable y = net(nn::Variable(context, random_floats(4 * kLoopWidth, batch), {4, kLoopWidth}));
    return nn::sum(y * y);
  }

  float step(int64_t number, float factor = 1) {
    const nn::Variable own = loss(10 * number + job.rank());
    const float value = own.to_vector().front();
    own.backward(factor);
    job.step(1);
    job.zero_grad();
    return value;
  }

  std::vector<float> weights(const char* name = "body.weight") {
    const StateEntry entry = job.full_state_dict().at(name);
    return {entry.values().begin(), entry.values().end()};
  }

  Job& job;
  nn::JobContext context{job};
  nn::Handle<LoopNet> net = nn::make<LoopNet>();
};

TEST(OwnLoop, DropoutGoesOnFromACheckpointAsIfUnbroken) {
  const ScratchFolder folder;
  std::array<std::array<float, 3>, 2> losses{};
  for (const int resumes : {0, 1}) {
    run_jobs(3, [&](Job& job) {
      OwnLoop loop(job);
      job.add_optimizer(AdamW{});
      if (!job.load(folder.path())) {
        loop.context.seed_dropout(~uint64_t{5}, 4 * job.rank());
        for (const int step : {1, 2}) loop.step(step);
        job.save(folder.path(), 2);
      }
      losses.at(resumes).at(job.rank()) = loop.step(3);
      job.wait_for_save();
    });
  }
  EXPECT_EQ(losses[0], losses[1]);
}

TEST(OwnLoop, ABufferStaysFp32UnderBf16) {
  run_jobs(2, [](Job& job) {
    OwnLoop loop(job, {DType::kBFloat16});
    job.add_optimizer(Sgd{});
    EXPECT_TRUE(std::isfinite(loop.step(1)));
    EXPECT_EQ(loop.weights("gain").front(), 1.001F);
    const nn::Variable half =
        nn::cast(nn::Variable(loop.context, random_floats(kLoopWidth, 1), {1, kLoopWidth}), DType::kBFloat16);
    const nn::Variable& gain = loop.net->gain;
    EXPECT_EQ(nn::rms_norm(nn::layer_norm(half, gain, gain), gain).dtype(), DType::kBFloat16);
    EXPECT_EQ(nn::matmul(half, gain).dtype(), DType::kBFloat16);
  });
}

TEST(OwnLoop, AParameterLearnsOnlyWhileItIsUnfrozenAndResumesWithItsState) {
  const ScratchFolder folder;
  std::array<std::vector<float>, 2> ends;
  for (const int resumes : {0, 1}) {
    run_jobs(2, [&](Job& job) {
      OwnLoop loop(job, {}, true);
      job.add_optimizer(AdamW{});
      if (!job.load(folder.path())) {
        const std::vector<float> first = loop.weights();
        loop.step(1);
        EXPECT_EQ(loop.weights(), first);
        loop.net->body->weight.unfreeze();
        loop.step(2);
        EXPECT_NE(loop.weights(), first);
        job.save(folder.path(), 2);
      }
      loop.net->body->weight.unfreeze();
      loop.net->head->weight.freeze();
      const std::vector<float> head = loop.weights("head.weight");
      loop.step(3);
      EXPECT_EQ(loop.weights("head.weight"), head);
      if (std::vector<float> end = loop.weights(); job.rank() == 0) ends.at(resumes) = std::move(end);
      job.wait_for_save();
    });
  }
  EXPECT_TRUE(same_bits(ends[0], ends[1]));
}

TEST(OwnLoop, ARunRollsBackToBeforeAnUnfreezingAndRanksMustFreezeAlike) {
  const ScratchFolder folder;
  run_jobs(2, [&](Job& job) {
    OwnLoop loop(job, {}, true);
    job.add_optimizer(AdamW{});
    loop.step(1);
    job.save(folder.path(), 1);
    loop.net->body->weight.unfreeze();
    loop.step(2);
    const std::vector<float> first_time = loop.weights();
    job.load(folder.path());
    loop.step(2);
    EXPECT_TRUE(same_bits(loop.weights(), first_time));
    if (job.rank() == 0) loop.net->head->bias.freeze();
    EXPECT_TRUE(fails_with([&] { job.step(); }, {"1 frozen"}));
  });
}

TEST(OwnLoop, AnEmaFollowsFp64AndResumesOnOtherRanksFromDisk) {
  const ScratchFolder folder;
  std::vector<double> exact;
  for (const int ranks : {2, 3}) {
    const auto body = [&](Job& job) {
      OwnLoop loop(job, {DType::kBFloat16});
      job.add_optimizer(Sgd{.lr = 0.5});
      Ema ema(job, 0.75);
      const int64_t first = job.load(folder.path()).value_or(Job::Saved()).step;
      for (int64_t step = first; step < first + 3; ++step) {
        loop.step(step);
        ema.update();
        const std::vector<float> now = loop.weights();
        if (job.rank() != 0) continue;
        if (exact.empty()) exact.assign(now.begin(), now.end());
        for (size_t i = 0; i < now.size(); ++i) exact[i] += 0.25 * (now[i] - exact[i]);
      }
      const std::vector<float> own = loop.weights();
      {
        const UseEma averaged(ema);
        const std::vector<float> average = loop.weights();
        if (job.rank() == 0) {
          EXPECT_TRUE(all_close(average, exact, 1e-6, 1e-7));
        }
        EXPECT_TRUE(fails_with([&] { job.step(); }, {"'ema'", "UseEma"}));
        EXPECT_TRUE(fails_with([&] { job.load_state_dict(job.full_state_dict()); }, {"'ema'", "UseEma"}));
        EXPECT_TRUE(fails_with([&] { job.save(folder.path(), 9); }, {"'ema'", "UseEma"}));
      }
      EXPECT_TRUE(same_bits(loop.weights(), own));
      EXPECT_TRUE(fails_with([&] { Ema(job, 0.5, "late").update(); }, {"after a step or a load"}));
      job.save(folder.path(), first + 3);
      job.wait_for_save();
    };
    run_jobs(ranks, body, {.offload = ranks == 3 ? FSDP_OFFLOAD_DISK : FSDP_OFFLOAD_NONE});
  }
}

TEST(OwnLoop, AParameterWithoutAnOptimizerIsAnErrorAndSkippedStepsAreAWarning) {
  std::vector<std::string> warnings;
  const auto log = [](void* data, int32_t /*level*/, const char* line) {
    if (std::string_view(line).find("skipped") != std::string_view::npos)
      static_cast<decltype(warnings)*>(data)->emplace_back(line);
  };
  const auto body = [](Job& job) {
    OwnLoop loop(job);
    job.add_optimizer(Sgd{}, [](const fsdp_parameter& each) { return each.ndim == 2; });
    EXPECT_TRUE(fails_with([&] { job.step(); }, {"no optimizer takes", "'body.bias' and 1 more"}));
    job.add_optimizer(Sgd{});
    for (int step = 0; step < 35; ++step) loop.step(step, step == 1 ? 1 : NAN);
  };
  run_jobs(2, body, {.log = log, .log_data = &warnings});
  ASSERT_EQ(warnings.size(), 2);
  EXPECT_NE(warnings[0].find("3 steps in a row"), std::string::npos);
  EXPECT_NE(warnings[1].find("30 steps in a row"), std::string::npos);
}

TEST(OwnLoop, DealtMicroBatchesGiveTheSameBitsOnAnyRanks) {
  std::vector<std::vector<float>> ends;
  for (const int ranks : {1, 2, 3, 7}) {
    const auto body = [&](Job& job) {
      OwnLoop loop(job);
      job.add_optimizer(AdamW{});
      for (int64_t step = 0; step < 2; ++step) {
        for (const auto [index, weight] : job.deal(5)) {
          loop.context.seed_dropout(5 * step + index);
          loop.loss(5 * step + index).backward(weight);
        }
        job.step(1);
        job.zero_grad();
      }
      if (std::vector<float> end = loop.weights(); job.rank() == 0) ends.push_back(std::move(end));
    };
    run_jobs(ranks, body, {.sum_gradients = 1, .deterministic = 1});
    EXPECT_TRUE(same_bits(ends.back(), ends.front())) << ranks << " ranks";
  }
}

}  // namespace
}  // namespace fsdp::test
