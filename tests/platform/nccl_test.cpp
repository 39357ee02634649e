// What the GPU's communicators do beyond the contract that the collectives suite checks on every device.
#include <cmath>
#include <future>

#include "collectives/nccl/operations.h"
#include "fsdp/core/error.h"
#include "kernels/kernels.h"
#include "runtime/host_stream.h"
#include "tests/platform/emulated.h"
#include "tests/support/expect.h"
#include "tests/support/log_book.h"

namespace fsdp::test {
namespace {

using Nccl = Emulated;
using Floats = std::vector<float>;

Tensor input(const Rank& rank, const Floats& values) {
  Tensor tensor = to_device(rank.device(), values, {std::ssize(values)});
  rank.communicator.stream().follow(rank.device().compute());
  return tensor;
}

Floats result(const Rank& rank, const Event& done, const Tensor& tensor) {
  rank.device().compute().wait(done);
  return to_host<float>(rank.device(), tensor);
}

Floats sum_of(const Rank& rank, const Floats& values, std::string_view label = {}) {
  const Tensor tensor = input(rank, values);
  return result(rank, rank.communicator.all_reduce(tensor, Reduction::kSum, label), tensor);
}

/// Small integers, whose sums are exact in any order.
float term(int rank, int64_t i) { return static_cast<float>((i * 7 + int64_t{rank} * 13) % 101); }

Floats terms(int rank, int64_t count) {
  Floats values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = term(rank, i);
  return values;
}

void check_reduce_scatter(const Rank& rank, int64_t numel, const ReduceScatterOptions& options) {
  const Tensor shard = input(rank, Floats(numel, 1000));
  const Tensor full = input(rank, terms(rank.index(), numel * rank.size()));
  Floats expected(numel, options.add ? 1000 : 0);
  for (int peer = 0; peer < rank.size(); ++peer) {
    for (int64_t i = 0; i < numel; ++i) expected[i] += options.factor * term(peer, rank.index() * numel + i);
  }
  EXPECT_TRUE(same_bits(result(rank, rank.communicator.reduce_scatter(shard, full, options), shard), expected));
}

void check_reductions(const Rank& rank) {
  for (const ReduceScatterOptions options : {ReduceScatterOptions{1, false}, {0.25, false}, {1, true}, {0.25, true}}) {
    check_reduce_scatter(rank, 37, options);
  }
  EXPECT_EQ(sum_of(rank, {static_cast<float>(rank.index()), 1}), (Floats{3, 3}));
  const Tensor values = input(rank, {rank.index() == 1 ? NAN : 5, static_cast<float>(-1 - rank.index())});
  const Floats maxima = result(rank, rank.communicator.all_reduce(values, Reduction::kMax), values);
  EXPECT_TRUE(std::isnan(maxima[0]));
  EXPECT_EQ(maxima[1], -1);
}

TEST_F(Nccl, NativeReductionsHonourFactorAddAndNaN) {
  for_each_schedule([] { run_on_gpus(3, check_reductions); }, 4);
}

TEST_F(Nccl, RanksThatShareAGpuReduceThroughTheHost) {
  for (const uint64_t seed : {0, 1, 12}) {
    emulator::reset({.seed = seed, .gpus = 1});
    run_on_gpus(3, check_reductions);
  }
}

TEST_F(Nccl, OnlyTheDeterministicOptionSumsInRankOrder) {
  for (const bool deterministic : {true, false}) {
    const auto body = [&](const Rank& rank) {
      const float mine = Floats{1e8, -1e8, 1}[rank.index()];
      const Tensor shard = input(rank, {0});
      const Tensor full = input(rank, Floats(3, mine));
      const Floats expected{deterministic ? 1.0F : 0.0F};
      EXPECT_EQ(result(rank, rank.communicator.reduce_scatter(shard, full), shard), expected);
      EXPECT_EQ(sum_of(rank, {mine}), expected);
    };
    run_on_gpus(3, body, {.deterministic = deterministic});
  }
}

TEST_F(Nccl, HalvesAreSummedInFp32ByDefault) {
  run_on_gpus(3, [](const Rank& rank) {
    const Tensor halves = Tensor::empty(rank.device(), {3}, DType::kFloat16);
    kernels::fill(rank.backend, halves, rank.index() == 1 ? 1 : 60000);
    const Tensor shard = input(rank, {0});
    EXPECT_EQ(result(rank, rank.communicator.reduce_scatter(shard, halves), shard), Floats{120001});
  });
}

/// On two ranks this is one chunk more than there are buffers, so that a buffer is used again.
constexpr int64_t kPipelinedNumel = NcclStaging::kBuffers * NcclStaging::kChunkBytes / 4 / 2 + 1001;

TEST_F(Nccl, LargeReductionsInRankOrderTakeBoundedStaging) {
  const auto body = [](const Rank& rank) {
    check_reduce_scatter(rank, kPipelinedNumel, {0.5, true});
    Floats expected = terms(0, kPipelinedNumel);
    for (int64_t i = 0; i < kPipelinedNumel; ++i) expected[i] += term(1, i);
    EXPECT_TRUE(same_bits(sum_of(rank, terms(rank.index(), kPipelinedNumel)), expected));
    EXPECT_EQ(rank.device().pool(Use::kStaging).stats().reserved_bytes,
              NcclStaging::kBuffers * NcclStaging::kChunkBytes);
  };
  run_on_gpus(2, body, {.deterministic = true});
}

TEST_F(Nccl, ATransferWaitsForTheFoldThatLastReadItsBuffer) {
  const auto body = [](const Rank& rank) {
    const Floats values{1, 2, 3, 4, 5};
    const Tensor sent = input(rank, values);
    const Tensor buffers = input(rank, Floats(NcclStaging::kBuffers));
    const Tensor folded = input(rank, Floats(values.size()));
    const auto buffer = [&](int64_t chunk) { return floats(buffers) + chunk % NcclStaging::kBuffers; };
    const auto side = rank.device().make_stream();
    Stream& main = rank.communicator.stream();
    pipeline_chunks(
        std::ssize(values), main, side.get(),
        [&](int64_t chunk, Stream& stream) { stream.copy(buffer(chunk), floats(sent) + chunk, sizeof(float)); },
        [&](int64_t chunk, Stream& stream) { stream.copy(floats(folded) + chunk, buffer(chunk), sizeof(float)); });
    EXPECT_EQ(result(rank, main.record(), folded), values);
  };
  for_each_schedule([&] { run_on_gpus(1, body); });
}

TEST_F(Nccl, TheFoldOfOneChunkOverlapsTheTransferOfTheNext) {
  std::promise<void> second_transfer;
  const auto main = make_thread_stream();
  const auto side = make_thread_stream();
  const auto transfer = [&](int64_t chunk, Stream& stream) {
    if (chunk == 1) stream.call([&] { second_transfer.set_value(); });
  };
  const auto fold = [&](int64_t chunk, Stream& stream) {
    if (chunk != 0) return;
    stream.call([&] { EXPECT_EQ(second_transfer.get_future().wait_for(kTimeout), std::future_status::ready); });
  };
  pipeline_chunks(2, *main, side.get(), transfer, fold);
  main->synchronize();
}

TEST_F(Nccl, BlockingModeIsWarnedOfWhereRanksMustConnect) {
  for (const auto& [setting, ranks, warned] : {std::tuple("1", 2, true), {"1", 1, false}, {"0", 2, false}}) {
    const ScopedVariable blocking("NCCL_COMM_BLOCKING", setting);
    LogBook log;
    run_on_threads(ranks, [&](Communicator& host) {
      open_platform(host, {DeviceChoice::kCuda, 1, host.rank(), false, {.log = log.logger(host.rank())}});
    });
    EXPECT_EQ(log.str().find("NCCL_COMM_BLOCKING=1") != std::string::npos, warned) << log.str();
  }
}

/// The first outgrows its staging while a call that uses it is still queued, and the second takes it over.
void reduce_on_two_communicators(const Rank& rank) {
  const auto second = rank.communicator.duplicate();
  const std::array<Communicator*, 4> order{&rank.communicator, &rank.communicator, second.get(), &rank.communicator};
  const std::array<int64_t, 4> sizes{5, 20000, 5, 5};
  std::vector<Tensor> tensors;
  tensors.reserve(order.size());
  for (size_t i = 0; i < order.size(); ++i) {
    tensors.push_back(input(rank, Floats(sizes[i], static_cast<float>(10 * i + rank.index()))));
  }
  second->stream().follow(rank.device().compute());
  for (size_t i = 0; i < order.size(); ++i) order[i]->all_reduce(tensors[i]);
  rank.device().compute().follow(second->stream());
  rank.device().compute().follow(rank.communicator.stream());
  for (size_t i = 0; i < order.size(); ++i) {
    EXPECT_EQ(to_host<float>(rank.device(), tensors[i]), Floats(sizes[i], static_cast<float>(20 * i + 1)));
  }
}

TEST_F(Nccl, SeveralCommunicatorsKeepOneOrder) {
  for (const char* implicit : {"0", "1"}) {
    const ScopedVariable order("NCCL_LAUNCH_ORDER_IMPLICIT", implicit);
    for_each_schedule([] { run_on_gpus(2, reduce_on_two_communicators, {.deterministic = true}); });
  }
}

TEST_F(Nccl, OutgrownStagingWaitsForTheCallsThatUseIt) {
  const auto body = [](const Rank& rank) {
    const Tensor small = input(rank, {1});
    const Tensor large = input(rank, Floats(20000));
    rank.communicator.all_reduce(small);
    const Event done = rank.communicator.all_reduce(large);
    const Tensor heir = Tensor::empty(rank.device(), {2}, DType::kFloat32, Use::kStaging);
    kernels::fill(rank.backend, heir, 7);
    EXPECT_EQ(result(rank, done, heir), (Floats{7, 7}));
    EXPECT_EQ(to_host<float>(rank.device(), small), Floats{2});
  };
  for_each_schedule([&] { run_on_gpus(2, body, {.deterministic = true}); }, 4);
}

TEST_F(Nccl, NoResultOfAMismatchedCallReachesTheHost) {
  for_each_schedule(
      [] {
        run_on_gpus(2, [](const Rank& rank) {
          const auto sum = [&] { sum_of(rank, {1}, rank.index() == 0 ? "blocks.0" : "blocks.1"); };
          EXPECT_TRUE(fails_with(sum, {"diverged", "all_reduce 'blocks.0'", "all_reduce 'blocks.1'"}));
        });
      },
      3);
}

TEST_F(Nccl, AMismatchThatHangsTheGpuEndsEveryWait) {
  run_on_gpus(3, [](const Rank& rank) {
    EXPECT_TRUE(fails_with([&] { sum_of(rank, Floats(rank.index() == 2 ? 4 : 5)); }, {"diverged", "4 x", "5 x"}));
  });
}

TEST_F(Nccl, ABrokenLinkFailsAllRanks) {
  emulator::set_links(1, emulator::Links::kBroken);
  run_on_gpus(3, [](const Rank& rank) {
    EXPECT_TRUE(fails_with([&] { sum_of(rank, {1}); }, {"NCCL failed", "a link is broken"}));
  });
}

TEST_F(Nccl, ASilentLinkFailsAllRanksAtTheDeadline) {
  emulator::set_links(0, emulator::Links::kSilent);
  const auto body = [](const Rank& rank) {
    // Another communicator's call waits behind the first, so that aborting them in turn would hang.
    const auto second = rank.communicator.duplicate();
    const Tensor values = input(rank, {1});
    const auto sum_twice = [&] {
      second->all_reduce(values, Reduction::kSum, "first");
      sum_of(rank, {1}, "second");
    };
    EXPECT_TRUE(fails_with(sum_twice, {"did not finish on the GPU within the timeout of 2 s"}));
  };
  run_on_gpus(2, body, {.communication = {.timeout = std::chrono::seconds(2)}});
}

TEST_F(Nccl, ACallThatOutlivesItsCommunicatorIsStillWatched) {
  emulator::set_links(0, emulator::Links::kSilent);
  const auto body = [](const Rank& rank) {
    const Tensor values = input(rank, {1});
    const Event done = rank.communicator.duplicate()->all_reduce(values);
    EXPECT_TRUE(fails_with([&] { done.wait(); }, {"did not finish on the GPU"}));
  };
  run_on_gpus(2, body, {.communication = {.timeout = std::chrono::seconds(3)}});
}

TEST_F(Nccl, AnAbortAfterTheCallsWereMadeReleasesThePeers) {
  emulator::set_links(0, emulator::Links::kSilent);
  run_on_gpus(2, [](const Rank& rank) {
    const Tensor values = input(rank, {1});
    const Event done = rank.communicator.all_reduce(values);
    if (rank.index() == 0) {
      rank.communicator.host().stream().synchronize();
      rank.communicator.abort("the disk is full");
    }
    EXPECT_TRUE(fails_with([&] { done.wait(); }, {"the disk is full"}));
  });
}

TEST_F(Nccl, ARankThatThrowsIsTheOneReported) {
  const auto body = [](const Rank& rank) {
    sum_of(rank, {1});
    if (rank.index() == 1) throw Error("the batch is damaged");
    sum_of(rank, {1});
  };
  EXPECT_TRUE(fails_with([&] { run_on_gpus(3, body); }, {"the batch is damaged"}));
}

TEST_F(Nccl, AnExceptionUnwindsPastACallThatCanNeverFinish) {
  const auto body = [](const Rank& rank) {
    const Tensor values = input(rank, {1});
    const auto twin = rank.communicator.duplicate();
    if (rank.index() == 0) return rank.communicator.barrier();
    twin->all_reduce(values);
    throw Error("the batch is damaged");
  };
  EXPECT_TRUE(fails_with([&] { run_on_gpus(2, body); }, {"the batch is damaged"}));
}

TEST_F(Nccl, ARankThatFinishesEarlyIsNamed) {
  const auto body = [](const Rank& rank) {
    if (rank.index() == 0) sum_of(rank, {1}, "one more batch");
  };
  EXPECT_TRUE(fails_with([&] { run_on_gpus(2, body); }, {"rank 1 called barrier 'closing NCCL'", "one more batch"}));
}

TEST_F(Nccl, NoRoomForStagingFailsAllRanks) {
  const auto body = [](const Rank& rank) {
    if (rank.index() == 1) rank.device().pool(Use::kStaging).set_limit(0);
    EXPECT_TRUE(fails_with([&] { sum_of(rank, {1}); }, {"out of memory", "receive buffers"}));
  };
  run_on_gpus(2, body, {.deterministic = true});
}

}  // namespace
}  // namespace fsdp::test
