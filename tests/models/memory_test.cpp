// What sharding promises about memory, read from the pools' counters while GPT-2 trains.
#include <malloc.h>

#include "fsdp/models/gpt2.h"
#include "fsdp/nn/functional.h"
#include "fsdp/nn/recompute.h"
#include "nn/fully_shard.h"
#include "sharding/checkpoint/checkpoint_writer.h"
#include "tests/support/expect.h"
#include "tests/support/jobs.h"

namespace fsdp::models {
namespace {

using test::Rank;

constexpr int64_t kWidth = 48;
constexpr int64_t kVocabulary = 301;
constexpr int64_t kContext = 8;
constexpr int64_t kBlockBytes = (12 * kWidth * kWidth + 13 * kWidth) * 4;
constexpr int64_t kRootBytes = (kVocabulary + kContext + 2) * kWidth * 4;

class Training {
 public:
  Training(const Rank& rank, int64_t layers, Offload offload = Offload::kNone)
      : rank_(rank),
        job_(test::open_engine_job(rank, {.offload = {.to = offload}})),
        model_(nn::make<Gpt2>(Gpt2Options{
            .layers = layers, .heads = 2, .width = kWidth, .context = kContext, .vocabulary = kVocabulary})),
        optimizer_(sharded(), AdamW{}) {}

  void step(int micro_batches = 1, int64_t length = kContext) {
    for (int i = 0; i < micro_batches; ++i) loss(length).backward();
    optimizer_.step(1);
    optimizer_.zero_grad();
  }

  void evaluate(int64_t length) {
    const nn::NoGrad no_grad(context_);
    loss(length);
  }

  Optimizer& optimizer() { return optimizer_; }
  PoolStats stats(Use use) const { return rank_.device().pool(use).stats(); }

 private:
  Engine& sharded() {
    if (nn::engine_of(context_).options().offload.to != Offload::kNone) {
      for (nn::Module* block : model_->blocks()) nn::checkpoint_activations(*block, context_, {.offload_inputs = true});
    }
    model_->shard(context_, {});
    return nn::engine_of(context_);
  }

  nn::Variable loss(int64_t length) {
    const nn::Variable tokens(context_, test::random_ids(length, kVocabulary, rank_.index()), {1, length});
    return nn::cross_entropy_sum(model_(tokens), tokens);
  }

  const Rank& rank_;
  Job job_;
  nn::JobContext context_{job_};
  nn::Handle<LanguageModel> model_;
  Optimizer optimizer_;
};

TEST(Memory, ModelStateFallsAsOneOverTheRanks) {
  constexpr int64_t kLayers = 3;
  for (const int ranks : {1, 2, 3, 4, 8}) {
    test::run_ranks(ranks, [&](const Rank& rank) {
      Training training(rank, kLayers);
      training.step();
      const int64_t weights = training.stats(Use::kParameters).peak_live_bytes;
      const int64_t share = (kLayers * kBlockBytes + kRootBytes) / ranks;
      EXPECT_GE(weights, share);
      EXPECT_LE(weights, share + share / 20);  // Alignment, which is felt at this small size.
      EXPECT_EQ(training.stats(Use::kGradients).peak_live_bytes, weights);
      EXPECT_EQ(training.stats(Use::kOptimizer).peak_live_bytes, 2 * weights);
    });
  }
}

TEST(Memory, WholeBuffersAreTheRootAndTwoBlocksAtAnyDepthAndAccumulation) {
  const auto whole_buffers = [](int64_t layers, int micro_batches) {
    std::pair<int64_t, int64_t> reserved;
    test::run_ranks(2, [&](const Rank& rank) {
      Training training(rank, layers);
      for (int step = 0; step < 2; ++step) training.step(micro_batches);
      if (rank.index() == 0)
        reserved = {training.stats(Use::kGathered).reserved_bytes, training.stats(Use::kReduce).reserved_bytes};
    });
    return reserved;
  };
  const auto shallow = whole_buffers(3, 1);
  EXPECT_EQ(whole_buffers(12, 1), shallow);
  EXPECT_EQ(whole_buffers(3, 4), shallow);
  EXPECT_GE(shallow.first, kRootBytes + 2 * kBlockBytes);
  EXPECT_LT(shallow.first, kRootBytes + 3 * kBlockBytes);
  EXPECT_LT(shallow.second, kRootBytes + 3 * kBlockBytes);
}

TEST(Memory, AWarmStepAllocatesNothing) {
  for (const auto& [ranks, background] : {std::pair(1, false), std::pair(2, false), std::pair(3, true)}) {
    const auto body = [](const Rank& rank) {
      Training training(rank, 3);
      training.step(2);
      const PoolStats warm = rank.device().total_stats();
      for (int64_t step = 0; step < 6; ++step) {
        training.step(2, kContext - step);
        training.evaluate(1 + step);
      }
      training.step(2);
      const PoolStats later = rank.device().total_stats();
      EXPECT_EQ(later.system_allocations, warm.system_allocations);
      EXPECT_EQ(later.live_bytes, warm.live_bytes);
      EXPECT_EQ(training.stats(Use::kActivations).live_bytes, 0);
    };
    test::run_ranks(ranks, body, background);
  }
}

/// Pools, the heap, descriptors and threads, each of which is also a stream on the CPU.
void expect_nothing_grows(int steps) {
  const auto count = [](const char* folder) { return std::distance(std::filesystem::directory_iterator(folder), {}); };
  const test::ScratchFolder folder;
  for (const Offload offload : {Offload::kNone, Offload::kDisk}) {
    test::run_ranks(2, [&](const Rank& rank) {
      Training training(rank, 1, offload);
      Engine& engine = training.optimizer().engine();
      CheckpointWriter writer(engine, CheckpointSeries(folder / std::to_string(static_cast<int>(offload))),
                              {.keep = 1});
      std::vector<int64_t> warm;
      int64_t warm_heap = 0, warm_threads = 0;
      for (int step = 1; step <= steps; ++step) {
        training.step(1, step <= 10 ? kContext : 1 + step % kContext);
        if (step % 10 != 0) continue;
        training.evaluate(step == 10 ? kContext : 1 + step % 7);
        writer.save(step, &training.optimizer());
        if (step != 10 && step != steps) continue;
        writer.wait();
        engine.host().barrier();
        if (rank.index() == 0) {
          std::vector<int64_t> held{count("/proc/self/fd")};
          for (const Use use : kUses) held.push_back(training.stats(use).reserved_bytes);
          const auto heap = static_cast<int64_t>(mallinfo2().uordblks);
          const int64_t threads = count("/proc/self/task");
          if (step == 10) std::tie(warm, warm_heap, warm_threads) = std::tuple(held, heap, threads);
          EXPECT_EQ(held, warm);
          if (test::device_under_test() == DeviceChoice::kCpu) {  // Elsewhere a driver's queues are in it too.
            EXPECT_LT(heap - warm_heap, 128 << 10);
          }
          EXPECT_LE(threads, warm_threads + 2);  // Each rank's last save may not have left the list yet.
        }
        engine.host().barrier();
      }
    });
  }
}

TEST(Memory, StaysFlatThroughTrainingEvaluationAndSaving) { expect_nothing_grows(40); }
TEST(SlowMemory, StaysFlatForAThousandSteps) { expect_nothing_grows(1000); }

TEST(Memory, APoolAtItsLimitSaysWhatHoldsTheMemory) {
  const auto body = [](const Rank& rank) {
    rank.device().pool(Use::kGathered).set_limit(kBlockBytes);
    Training(rank, 2).step();
  };
  EXPECT_TRUE(test::fails_with([&] { test::run_ranks(2, body); },
                               {"out of memory", "more of gathered units", "of parameters"}));
}

}  // namespace
}  // namespace fsdp::models
