// The Trainer as a program uses it, through the installed headers.
#include <nlohmann/json.hpp>

#include <cmath>
#include <csignal>
#include <set>

#include "examples/extending/objective.h"
#include "fsdp/nn.h"
#include "fsdp/tools.h"
#include "tests/support/expect.h"
#include "tests/support/jobs.h"

namespace fsdp {
namespace {

namespace fs = std::filesystem;
using example::Measurements;
using example::WeightedHuber;

/// It computes 0.5 * (first + second) + 0.25 at first.
struct Plane : nn::Module {
  nn::Parameter slopes = add_parameter("slopes", {1, 2}, Init::constant(0.5F));
  nn::Parameter offset = add_parameter("offset", {1}, Init::constant(0.25F));
  nn::Variable forward(const nn::Variable& x) const { return nn::linear(x, slopes, offset); }
};

struct Layers : nn::Module {
  nn::Handle<nn::Linear> in = add_module<nn::Linear>("in", 2, 96);
  std::vector<nn::Handle<nn::Linear>> layers = add_modules<nn::Linear>("layers", 3, 96, 96);
  nn::Handle<nn::Dropout> dropout = add_module<nn::Dropout>("dropout", 0.1F);
  nn::Handle<nn::Linear> out = add_module<nn::Linear>("out", 96, 1);

  nn::Variable forward(const nn::Variable& features) const {
    nn::Variable x = in(features);
    for (const auto& layer : layers) x = dropout(nn::gelu(layer(x)));
    return out(x);
  }
};

Measurements measurements(int count) {
  Measurements data;
  for (int i = 0; i < count; ++i) {
    const auto x = static_cast<float>(i);
    data.rows.push_back({std::sin(x), std::cos(2 * x), 3 * std::sin(x) - 0.1F * x, 1 + static_cast<float>(i % 3)});
  }
  return data;
}

std::string weights_in(const fs::path& run) { return test::file_contents(run / "model/model.safetensors"); }

template <class Model>
TrainResult train(int ranks, const Dataset& data, const TrainOptions& options) {
  TrainResult result;
  test::run_jobs(ranks, [&](Job& job) {
    const TrainResult own = Trainer(job, nn::make<Model>, data, WeightedHuber(), options).run();
    if (job.rank() == 0) result = own;
  });
  return result;
}

TEST(OwnObjective, GivesTheLossesMetricsAndWeightsOfPlainGradientDescent) {
  constexpr int kSteps = 3;
  constexpr double kLr = 0.25;
  const Measurements data = measurements(11);
  std::array<double, 3> plane{0.5, 0.5, 0.25};
  std::vector<std::pair<double, double>> expected;
  for (int step = 0; step <= kSteps; ++step) {
    std::array<double, 3> gradient{};
    auto& [loss, absolute_error] = expected.emplace_back();
    for (const auto& [first, second, value, weight] : data.rows) {
      const double error = plane[0] * first + plane[1] * second + plane[2] - value;
      loss += weight * (std::abs(error) < 1 ? error * error / 2 : std::abs(error) - 0.5) / 11;
      absolute_error += std::abs(error) / 11;
      const double slope = weight * std::clamp(error, -1.0, 1.0) / 11;
      gradient = {gradient[0] + slope * first, gradient[1] + slope * second, gradient[2] + slope};
    }
    for (size_t i = 0; i < 3 && step < kSteps; ++i) plane.at(i) -= kLr * gradient.at(i);
  }

  for (const int ranks : {1, 2, 3, 5}) {
    const test::ScratchFolder out;
    test::run_jobs(ranks, [&](Job& job) {
      const auto check_step = [&](const StepMetrics& step) {
        EXPECT_NEAR(step.loss, expected[step.step - 1].first, 1e-6);
        EXPECT_NEAR(step.metrics.at("absolute_error"), expected[step.step - 1].second, 1e-6);
      };
      Trainer trainer(job, nn::make<Plane>, {data, data}, WeightedHuber(),
                      {.out = out.path(),
                       .steps = kSteps,
                       .global_batch = 11,
                       .micro_batch = 3,
                       .optimizer = Sgd{.lr = kLr},
                       .schedule = Schedule::kConstant,
                       .clip = 0,
                       .param_dtype = DType::kFloat32,
                       .on_step = check_step});
      EXPECT_TRUE(trainer.run().finished);
      EXPECT_NEAR(trainer.evaluate(data).loss, expected.back().first, 1e-6);
      const nn::NoGrad no_grad(trainer.context());
      const nn::Variable origin(trainer.context(), std::vector<float>{0, 0}, {1, 2});
      EXPECT_NEAR(trainer.model<Plane>()(origin).to_vector()[0], plane[2], 1e-6);
    });
    const std::string lines = test::file_contents(out.path() / "metrics.jsonl");
    const auto last = nlohmann::json::parse(lines.substr(lines.rfind('{')));
    EXPECT_NEAR(last.at("absolute_error"), expected[kSteps - 1].second, 1e-6);
    EXPECT_NEAR(last.at("val_absolute_error"), expected[kSteps].second, 1e-6);
  }
}

TEST(OwnModel, ResumesOnOtherRanksWithOtherSettingsToTheSameBytes) {
  const Measurements data = measurements(23);
  const test::ScratchFolder unbroken, broken;
  TrainOptions options{.out = unbroken.path(), .resume = true, .epochs = 2, .global_batch = 7, .micro_batch = 2};
  EXPECT_EQ(train<Layers>(1, data, options).step, 7);

  options.out = broken.path();
  options.stop_after = 3;
  EXPECT_FALSE(train<Layers>(3, data, options).finished);
  options.stop_after.reset();
  EXPECT_TRUE(test::fails_with([&] { train<Layers>(2, measurements(24), options); }, {"another run", "24 samples"}));
  Measurements as_many = data;
  for (Measurements::Row& row : as_many.rows) row.value += 1;
  EXPECT_TRUE(
      test::fails_with([&] { train<Layers>(2, as_many, options); }, {"another run", "first that it trains on"}));
  EXPECT_TRUE(test::fails_with([&] { train<Plane>(2, data, options); }, {"another run", "shapes"}));
  options.recompute = true;
  EXPECT_TRUE(train<Layers>(2, data, options).finished);
  EXPECT_FALSE(weights_in(broken.path()).empty());
  EXPECT_TRUE(weights_in(broken.path()) == weights_in(unbroken.path()));
}

TEST(OwnModel, HasItsTrainedWeightsEvenIfTheRunHadFinishedAlready) {
  const Measurements data = measurements(9);
  for (const bool checkpoint : {false, true}) {
    const test::ScratchFolder out;
    std::vector<double> losses;
    for (const bool resume : {checkpoint, true}) {
      test::run_jobs(2, [&](Job& job) {
        Trainer trainer(job, nn::make<Layers>, data, WeightedHuber(),
                        {.out = out.path(), .resume = resume, .steps = 3});
        EXPECT_TRUE(trainer.run().finished);
        EXPECT_EQ(job.full_state_dict().size(), 10);
        const double loss = trainer.evaluate(data).loss;
        if (job.rank() == 0) losses.push_back(loss);
      });
    }
    EXPECT_EQ(losses[0], losses[1]);
    export_model(out.path(), out.path() / "exported");
    EXPECT_TRUE(test::file_contents(out.path() / "exported/model.safetensors") == weights_in(out.path()));
  }
}

TEST(OwnModel, IsShardedByItsNumberedModulesAndHoldsWhatItsPlanSays) {
  const Measurements data = measurements(40);
  const test::ScratchFolder out;
  test::run_jobs(2, [&](Job& job) {
    int64_t peak_bytes = 0;
    Trainer trainer(
        job, nn::make<Layers>, data, WeightedHuber(),
        {.out = out.path(), .steps = 4, .on_step = [&](const StepMetrics& step) { peak_bytes = step.peak_bytes; }});
    EXPECT_LT(trainer.plan({.ranks = 16}).memory.device.optimizer, trainer.plan().memory.device.optimizer);
    EXPECT_TRUE(fs::is_empty(out.path()));
    const Plan plan = trainer.plan();
    trainer.run();
    EXPECT_EQ(job.shard_metadata().shards.size(), 4);
    EXPECT_LE(peak_bytes, plan.peak_bytes());
  });
}

TEST(OwnModel, KeepsTheModulesThatItHasPutInEvalModeSo) {
  const Measurements data = measurements(8);
  const test::ScratchFolder out;
  const auto make_model = [] {
    auto model = nn::make<Layers>();
    model->dropout->eval();
    return model;
  };
  const auto objective = [](const auto& model, const Batch& batch) {
    EXPECT_FALSE(model->dropout->training());
    const nn::Variable y = model(batch.inputs);
    EXPECT_EQ(model->in->training(), y.requires_grad());
    return sum(square(y));
  };
  test::run_jobs(2, [&](Job& job) {
    Trainer(job, make_model, {data, data}, objective, {.out = out.path(), .steps = 2, .eval_every = 1}).run();
  });
}

TEST(OwnObjective, WithAPenaltyGivesTheSameBitsOnRanksThatRunOutOfSamples) {
  const Measurements data = measurements(6);
  const auto penalized = [](const nn::Handle<Plane>& model, const Batch& batch) {
    const nn::Variable error = sum(square(model(batch.inputs) - batch.targets));
    const nn::Variable& slopes = model->slopes;
    return error + sum(square(slopes));
  };
  std::set<std::pair<double, std::string>> results;
  for (const int ranks : {1, 2, 5}) {
    const test::ScratchFolder out;
    double loss = 0;
    test::run_jobs(ranks, [&](Job& job) {
      const auto keep_loss = [&](const StepMetrics& step) {
        if (job.rank() == 0) loss += step.loss + (step.validation ? step.validation->loss : 0);
      };
      Trainer(job, nn::make<Plane>, {data, data}, penalized,
              {.out = out.path(), .steps = 2, .global_batch = 6, .micro_batch = 2, .on_step = keep_loss})
          .run();
    });
    results.emplace(loss, weights_in(out.path()));
  }
  EXPECT_EQ(results.size(), 1);
}

TEST(OwnCode, ThatThrowsOnOneRankLeavesTheLastStepSaved) {
  struct Unreadable : Measurements {
    Batch load(nn::Context& context, const Samples& samples) const override {
      if (std::ranges::count(samples.indices, 3) > 0 && samples.position > 0) throw std::out_of_range("no row 3");
      return Measurements::load(context, samples);
    }
  } unreadable;
  const Measurements data = measurements(8);
  unreadable.rows = data.rows;
  const test::ScratchFolder out;
  TrainOptions options{.out = out.path(), .resume = true, .steps = 3, .micro_batch = 1};
  const auto stop_on_rank_1 = [&](Job& job) {
    TrainOptions own = options;
    own.on_step = [&](const StepMetrics& step) {
      if (step.step == 2 && job.rank() == 1) throw std::domain_error("that is enough");
    };
    Trainer(job, nn::make<Plane>, data, WeightedHuber(), own).run();
  };
  EXPECT_TRUE(test::fails_with([&] { test::run_jobs(2, stop_on_rank_1); }, {"that is enough", "Step 2 is saved"}));
  EXPECT_TRUE(fs::exists(out / "checkpoints/step-2"));
  const auto validate = [&](Job& job) {
    Trainer(job, nn::make<Plane>, {data, unreadable}, WeightedHuber(), options).run();
  };
  EXPECT_TRUE(test::fails_with([&] { test::run_jobs(2, validate); }, {"no row 3", "Step 3 is saved"}));
}

TEST(OwnDataset, ThatMeetsBadDataLeavesTheLastGoodStepSaved) {
  struct Damaged : Measurements {
    Batch load(nn::Context& context, const Samples& samples) const override {
      if (std::ranges::count(samples.indices, 9) > 0) throw BadData("row 9 is torn");
      return Measurements::load(context, samples);
    }
  } damaged;
  damaged.rows = measurements(12).rows;
  const test::ScratchFolder out, unbroken;
  TrainOptions options{.out = out.path(), .resume = true, .global_batch = 4, .micro_batch = 1, .shuffle = false};
  EXPECT_TRUE(test::fails_with([&] { train<Layers>(3, damaged, options); }, {"row 9 is torn", "Step 2 is saved"}));
  train<Layers>(2, measurements(12), options);
  options.out = unbroken.path();
  train<Layers>(1, measurements(12), options);
  EXPECT_TRUE(weights_in(out.path()) == weights_in(unbroken.path()));
}

TEST(HostTrainer, SavesOnASignalAndOtherwisePutsTheProgramsHandlersBack) {
  const Measurements data = measurements(12);
  const test::ScratchFolder out;
  const auto handler_now = [] { return std::signal(SIGTERM, SIG_DFL); };
  TrainOptions options{.out = out.path(), .resume = true, .steps = 5};
  options.on_step = [](const StepMetrics& step) {
    if (step.step == 2) std::raise(SIGTERM);
  };
  const TrainResult stopped = train<Plane>(2, data, options);
  EXPECT_EQ(std::tuple(stopped.step, stopped.finished, stopped.signal), std::tuple(2, false, SIGTERM));
  EXPECT_NE(handler_now(), SIG_DFL);
  EXPECT_TRUE(train<Plane>(3, data, options).finished);
  EXPECT_EQ(handler_now(), SIG_DFL);
  for (const int signal : {SIGINT, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU}) std::signal(signal, SIG_DFL);
}

TEST(TrainerMisuse, IsRefusedBeforeAnythingIsWritten) {
  const Measurements data = measurements(5);
  const test::ScratchFolder out;
  const auto refuses = [&](const auto& make_model, const TrainOptions& options, std::string_view cause) {
    const auto body = [&](Job& job) { Trainer(job, make_model, data, WeightedHuber(), options).run(); };
    EXPECT_TRUE(test::fails_with([&] { test::run_jobs(1, body); }, {cause}));
    EXPECT_TRUE(fs::is_empty(out.path())) << cause;
  };
  const auto fresh = nn::make<Plane>;
  refuses(fresh, {}, "--out");
  refuses(fresh, {.out = out.path(), .micro_batch = 0}, "--micro-batch is 0");
  refuses(fresh, {.out = out.path(), .optimizer = AdamW{.lr = -3}}, "-3");
  refuses(fresh, {.out = out.path(), .eval_every = 1}, "no data to validate on");
  refuses([same = fresh()] { return same; }, {.out = out.path()}, "the same one twice");

  const auto disagree = [&](Job& job) {
    Trainer(job, fresh, data, WeightedHuber(), {.out = out.path(), .steps = 1 + job.rank()}).run();
  };
  EXPECT_TRUE(test::fails_with([&] { test::run_jobs(2, disagree); }, {"--steps 1", "--steps 2"}));
  const auto split_the_data = [&](Job& job) {
    Measurements own = data;
    for (Measurements::Row& row : own.rows) row.first += static_cast<float>(job.rank());
    Trainer(job, fresh, own, WeightedHuber(), {.out = out.path()}).run();
  };
  EXPECT_TRUE(test::fails_with([&] { test::run_jobs(3, split_the_data); }, {"different data", "whole dataset"}));
  const auto forget_to_sum = [&](Job& job) {
    const auto unsummed = [](const auto& model, const Batch& batch) { return square(model(batch.inputs)); };
    Trainer(job, fresh, data, unsummed, {.out = out.path()}).run();
  };
  EXPECT_TRUE(test::fails_with([&] { test::run_jobs(1, forget_to_sum); }, {"not a floating scalar", "nn::sum"}));
}

}  // namespace
}  // namespace fsdp
