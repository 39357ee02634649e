#include <algorithm>
#include <atomic>
#include <latch>
#include <thread>

#include "collectives/threads.h"
#include "fsdp/core/error.h"
#include "tests/support/expect.h"

namespace fsdp::test {
namespace {

using namespace std::chrono_literals;
using Body = std::function<void(Communicator&)>;
using Parts = std::vector<std::string_view>;

/// Far longer than CTest allows, so a test that passes did not need it.
constexpr auto kNever = 1h;

/// On each of three ranks, `body` fails with `parts` in its message, and so does every later call.
void expect_failure_everywhere(const Body& body, const Parts& parts) {
  for (const bool background : {false, true}) {
    const auto check = [&](Communicator& job) {
      EXPECT_TRUE(fails_with([&] { body(job); }, parts)) << "rank " << job.rank();
      EXPECT_TRUE(fails_with([&] { job.barrier(); }, parts)) << "rank " << job.rank();
    };
    run_on_threads(3, check, {.timeout = kNever, .background = background});
  }
}

/// Rank 1 makes a call with `odd` set, and the others make it without.
void expect_mismatch(const std::function<Event(Communicator&, const Tensor&, bool odd)>& call, Parts parts) {
  parts.emplace_back("rank 1 called");
  const auto body = [&](Communicator& job) {
    std::vector<float> values(300'000);  // More than a link holds, so that a send too must wait.
    call(job, Tensor::borrow(values), job.rank() == 1).wait();
  };
  expect_failure_everywhere(body, parts);
}

TEST(HostMismatch, ADifferentLabelNamesBothAndLetsNoDataThrough) {
  const auto body = [](Communicator& job) {
    std::vector<float> values(3, static_cast<float>(job.rank()));
    const Tensor full = Tensor::borrow(values);
    const auto gather = [&] {
      job.all_gather(full, full.slice(job.rank(), 1), job.rank() == 1 ? "unit 3" : "unit 2").wait();
    };
    EXPECT_TRUE(fails_with(gather, {"rank 1 called all_gather 'unit 3' (call 1", "all_gather 'unit 2'"}));
    EXPECT_EQ(std::ranges::count(values, 1), job.rank() == 1 ? 3 : 0);
    job.barrier();
  };
  expect_failure_everywhere(body, {"diverged"});
}

TEST(HostMismatch, LongLabelsThatDifferOnlyInTheirHiddenMiddleFail) {
  const std::string filler(100, 'x');
  const auto call = [&](Communicator& job, const Tensor& values, bool odd) {
    return job.all_reduce(values, Reduction::kSum, "head" + filler + (odd ? "a" : "b") + filler + "tail");
  };
  expect_mismatch(call, {"'headx", "x...x", "xtail'"});
}

TEST(HostMismatch, DifferentOperationsFailEvenOnEmptyTensors) {
  const auto call = [](Communicator& job, const Tensor& values, bool odd) {
    const Tensor none = values.slice(0, 0);
    return odd ? job.all_gather(none, none) : job.reduce_scatter(none, none);
  };
  expect_mismatch(call, {"rank 1 called all_gather", "reduce_scatter"});
}

TEST(HostMismatch, DifferentSizesFail) {
  expect_mismatch([](auto& job, auto& values, bool odd) { return job.all_reduce(odd ? values.slice(0, 5) : values); },
                  {" 5 x fp32", "300000 x fp32"});
}

TEST(HostMismatch, DifferentDTypesFail) {
  const auto call = [](Communicator& job, const Tensor& values, bool odd) {
    return job.all_reduce(Tensor::borrow(values.data(), 4, odd ? DType::kBFloat16 : DType::kFloat16));
  };
  expect_mismatch(call, {"bf16", "fp16"});
}

TEST(HostMismatch, DifferentRootsFail) {
  expect_mismatch([](auto& job, auto& values, bool odd) { return job.broadcast(values, odd ? 1 : 0); },
                  {"root 0", "root 1"});
}

TEST(HostMismatch, DifferentReductionsFail) {
  const auto call = [](Communicator& job, const Tensor& values, bool odd) {
    return job.all_reduce(values, odd ? Reduction::kMax : Reduction::kSum);
  };
  expect_mismatch(call, {"sum", "max"});
}

TEST(HostMismatch, ASendThatMeetsACollectiveFails) {
  expect_mismatch([](auto& job, auto& values, bool odd) { return odd ? job.send(values, 0) : job.all_reduce(values); },
                  {"rank 0 called all_reduce", "rank 1 called send_receive"});
}

TEST(HostMismatch, AMismatchInASubgroupNamesRanksOfTheJobAndEndsAllOfIt) {
  const auto body = [](Communicator& job) {
    const auto group = job.split(job.rank() == 0 ? Communicator::kNobody : 0, -job.rank());
    if (group) group->barrier(job.rank() == 1 ? "left" : "right");
    job.barrier();
  };
  expect_failure_everywhere(body, {"rank 1 called barrier 'left'", "rank 2 called barrier 'right'"});
}

TEST(HostAbort, ReachesEveryCommunicatorAsAPeerError) {
  const auto body = [](Communicator& job) {
    const auto twin = job.duplicate();
    if (job.rank() == 2) std::thread([&] { job.abort("the disk is full"); }).join();
    twin->barrier();
  };
  expect_failure_everywhere(body, {"the disk is full"});

  std::atomic<int> echoes = 0;
  run_on_threads(3, [&](Communicator& job) {
    try {
      body(job);
    } catch (const PeerError& peer_error) {
      EXPECT_STREQ(peer_error.what(), "rank 2 reports: the disk is full");
      ++echoes;
    } catch (const Error&) {
      EXPECT_EQ(job.rank(), 2);
    }
  });
  EXPECT_EQ(echoes, 2);
}

TEST(HostException, TheLowestRankThatFailedByItselfHasItsErrorRethrown) {
  const auto body = [](Communicator& job) {
    if (job.rank() == 2) throw std::out_of_range("rank 2's");
    if (job.rank() == 3) throw std::domain_error("rank 3's");
    job.barrier();
  };
  EXPECT_THROW(run_on_threads(4, body, {.timeout = kNever}), std::out_of_range);
}

TEST(HostException, UnwindsPastACallThatCanNeverFinish) {
  const auto body = [](Communicator& job) {
    int32_t value = 0;
    const auto twin = job.duplicate();
    if (job.rank() == 0) return job.barrier();
    twin->all_reduce(Tensor::borrow(&value, 1, DType::kInt32));
    throw std::out_of_range("rank 1's");
  };
  EXPECT_THROW(run_on_threads(2, body, {.timeout = kNever}), std::out_of_range);
}

TEST(HostTimeout, NamesTheAbsentRankAndTheCall) {
  std::latch failed(1);
  const auto body = [&](Communicator& job) {
    if (job.rank() == 1) return failed.wait();
    EXPECT_TRUE(fails_with([&] { job.barrier("step 7"); },
                           {"rank 1 did not answer", "0.05 s", "barrier 'step 7' (call 1)", "raise the timeout"}));
    failed.count_down();
  };
  run_on_threads(2, body, {.timeout = 50ms});
}

TEST(HostTimeout, BlamesTheRankAtTheEndOfAChain) {
  std::latch others_failed(2);
  const auto body = [&](Communicator& job) {
    if (job.rank() == 2) return others_failed.wait();
    if (job.rank() == 1) std::this_thread::sleep_for(100ms);  // So that rank 0's time runs out first.
    int32_t value = 0;
    const auto receive = [&] { job.receive(Tensor::borrow(&value, 1, DType::kInt32), job.rank() + 1).wait(); };
    EXPECT_TRUE(fails_with(receive, {"rank 2 did not answer"}));
    others_failed.count_down();
  };
  run_on_threads(3, body, {.timeout = 3s});
}

TEST(HostTimeout, IsNotAwaitedForARankThatHasFinished) {
  const auto body = [](Communicator& job) {
    if (job.rank() == 0) job.barrier("one more batch");
  };
  EXPECT_TRUE(
      fails_with([&] { run_on_threads(2, body, {.timeout = kNever}); }, {"rank 1 has finished", "one more batch"}));
}

}  // namespace
}  // namespace fsdp::test
