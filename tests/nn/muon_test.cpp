// Muon's settings, its traffic and its overlap. The all-pairs test and tests/parity have more.
#include "fsdp/nn.h"
#include "tests/nn/scenario.h"
#include "tests/support/spy.h"

namespace fsdp::test {
namespace {

/// Its matrices are wide, tall and square, and it has no vectors.
Model matrices_alone() {
  const auto net =
      chain(dense(24, 67, false), dense(67, 31, false), dense(31, 31, false), dense(31, 5, false), dense(5, 9, false));
  return {net.shared(), {}, sum_of_outputs(net, {40, 24})};
}

void take_one_step(Job& job, const nn::Handle<nn::Sequential>& net, int64_t width,
                   const std::function<void()>& before_step) {
  nn::JobContext context(job);
  nn::fully_shard(net, context);
  job.add_optimizer(Muon{});
  nn::sum(net(nn::full(context, {2, width}, 1))).backward();
  before_step();
  job.step();
}

TEST(Muon, FollowsEachOfItsSettings) {
  for (const Muon& rule : {Muon{.lr = 0.02, .momentum = 0.5, .weight_decay = 3, .nesterov = false},
                           Muon{.lr = 0.02, .ns_steps = 2, .match_rms_adamw = false}}) {
    run_ranks(3, [&](const Rank& rank) {
      train_beside_reference(rank, matrices_alone, {.muon = rule, .clip = 0.5, .disk_chunk_numel = 128});
    });
  }
}

TEST(Muon, SendsEachDirectionOnceEachWayInBf16AndNoState) {
  run_ranks(3, [](const Rank& rank) {
    Spy spy(rank.communicator, rank.backend.device().space());
    Job job = open_job({rank.backend, spy});
    take_one_step(job, chain(dense(64, 64, false), dense(64, 64, false), dense(64, 64, false), dense(64, 64, false)),
                  64, [&] { spy.take(); });
    double bytes = 0;
    for (const Spy::Call& call : spy.take(Operation::kSendReceive)) bytes += static_cast<double>(call.bytes);
    bytes = job.all_reduce(bytes);
    EXPECT_GT(bytes, 0);
    EXPECT_LE(bytes, 4 * 64 * 64 * 2 * size_of(kBf16));
  });
}

TEST(HostMuon, MostTransfersRunBesideTheArithmetic) {
  const DryJob gpus = DryJob::on(Space::kDevice, 2, 1, {}, false);
  Job job = JobAccess::make(std::make_unique<JobState>(gpus, gpus.rates(true)));
  Timeline& timeline = JobAccess::state(job).device().timeline();
  const auto net = nn::make<nn::Sequential>();
  for (int layer = 0; layer < 20; ++layer) net->append(dense(2048, 2048, false));
  take_one_step(job, net, 2048, [&] { timeline.set_recording(true); });

  const std::vector<TimedSpan> spans = timeline.collect();
  int transfers = 0, hidden = 0;
  for (const TimedSpan& transfer : spans) {
    if (transfer.work.activity != Activity::kCommunication || transfer.work.bytes < (1 << 20)) continue;
    ++transfers;
    hidden += std::ranges::any_of(spans, [&](const TimedSpan& other) {
      return other.work.activity != Activity::kCommunication && other.work.bytes > 0 &&
             other.begin_ns < transfer.end_ns && transfer.begin_ns < other.end_ns;
    });
  }
  EXPECT_EQ(transfers, 10);  // Of what this rank sends, five are directions and five are updates.
  EXPECT_GE(hidden, transfers - 2);
}

TEST(Muon, RefusesVectorsAndSettingsOutOfRange) {
  run_jobs(1, [](Job& job) {
    nn::JobContext context(job);
    const auto layer = dense(3, 4);
    nn::fully_shard(layer, context);
    EXPECT_TRUE(fails_with([&] { job.add_optimizer(Muon{}); }, {"'bias' has shape [4]", "AdamW"}));
    EXPECT_TRUE(fails_with([&] { job.add_optimizer(Muon{.momentum = 1}); }, {"momentum"}));
    EXPECT_TRUE(fails_with([&] { job.add_optimizer(Muon{.ns_steps = 0}); }, {"ns_steps"}));
  });
}

}  // namespace
}  // namespace fsdp::test
