#include <algorithm>

#include "tests/collectives/data.h"
#include "tests/collectives/jobs.h"

namespace fsdp::test {
namespace {

/// The same range of each rank's sequence, in rank order.
Values from_every_rank(int ranks, int64_t first, int64_t count, DType dtype = DType::kFloat32) {
  Values all;
  for (int rank = 0; rank < ranks; ++rank) {
    const Values part = sequence(rank, first, count, dtype);
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

void check_all_gather(const Rank& rank, int64_t count, DType dtype) {
  const Tensor shard = put(rank, sequence(rank.index(), 0, count, dtype), dtype);
  const Tensor full = put(rank, Values(count * rank.size()), dtype);
  after_compute(rank).all_gather(full, shard).wait();
  EXPECT_TRUE(identical(get(rank, full), from_every_rank(rank.size(), 0, count, dtype))) << to_string(dtype);
}

TEST(AllGather, ConcatenatesShardsOfAnySize) {
  on_each_job([](const Rank& rank) {
    for (const int64_t count : awkward_counts(rank.size())) check_all_gather(rank, count, DType::kFloat32);
  });
}

TEST(AllGather, MovesEveryDType) {
  on_each_job([](const Rank& rank) {
    for (int dtype = 0; dtype <= static_cast<int>(DType::kBool); ++dtype) {
      check_all_gather(rank, 13, static_cast<DType>(dtype));
    }
  });
}

TEST(AllGather, WorksInPlace) {
  on_each_job([](const Rank& rank) {
    const int64_t count = awkward_counts(rank.size()).back();
    Values values(count * rank.size());
    std::ranges::copy(sequence(rank.index(), 0, count), values.begin() + rank.index() * count);
    const Tensor full = put(rank, values);
    after_compute(rank).all_gather(full, full.slice(rank.index() * count, count)).wait();
    EXPECT_TRUE(identical(get(rank, full), from_every_rank(rank.size(), 0, count)));
  });
}

TEST(Broadcast, CopiesTheRootsValues) {
  on_each_job([](const Rank& rank) {
    int root = 0;
    for (const int64_t count : awkward_counts(rank.size())) {
      root = (root + 1) % rank.size();
      const Tensor values = put(rank, sequence(rank.index(), 0, count));
      after_compute(rank).broadcast(values, root).wait();
      EXPECT_TRUE(identical(get(rank, values), sequence(root, 0, count)));
    }
  });
}

TEST(SendReceive, PassesUnequalSizesRoundARing) {
  on_each_job([](const Rank& rank) {
    const int to = (rank.index() + 1) % rank.size();
    const int from = (rank.index() + rank.size() - 1) % rank.size();
    const std::vector<int64_t> counts = awkward_counts(rank.size());
    for (size_t index = 0; index < counts.size(); ++index) {
      const auto values_of = [&](int sender) { return sequence(sender, 0, counts[(index + sender) % counts.size()]); };
      const Tensor sent = put(rank, values_of(rank.index()));
      const Tensor received = put(rank, Values(values_of(from).size()));
      after_compute(rank).send_receive(sent, to, received, from).wait();
      EXPECT_TRUE(identical(get(rank, received), values_of(from)));
    }
  });
}

TEST(SendReceive, InvolvesOnlyItsPeers) {
  on_each_job([](const Rank& rank) {
    const int last = rank.size() - 1;
    const int64_t count = awkward_counts(rank.size()).back();
    const Tensor values = put(rank, sequence(rank.index(), 0, count));
    if (last > 0 && rank.index() == 0) after_compute(rank).send(values, last).wait();
    if (last > 0 && rank.index() == last) after_compute(rank).receive(values, 0).wait();
    rank.communicator.barrier();
    EXPECT_TRUE(identical(get(rank, values), sequence(rank.index() == last ? 0 : rank.index(), 0, count)));
  });
}

TEST(HostSendReceive, MeetsASeparateSendAndReceiveInEitherOrder) {
  on_each_job([](const Rank& rank) {
    Communicator& host = rank.communicator.host();
    if (host.size() == 1 || host.rank() > 1) return;
    const int peer = 1 - host.rank();
    const int64_t count = awkward_counts(host.size()).back();
    const Values sent = sequence(host.rank(), 0, count);
    for (const bool send_first : {true, false}) {
      Values received(count);
      if (host.rank() == 0) host.send_receive(Tensor::borrow(sent), peer, Tensor::borrow(received), peer);
      if (host.rank() == 1 && send_first) host.send(Tensor::borrow(sent), peer);
      if (host.rank() == 1) host.receive(Tensor::borrow(received), peer);
      if (host.rank() == 1 && !send_first) host.send(Tensor::borrow(sent), peer);
      host.stream().synchronize();
      EXPECT_TRUE(identical(received, sequence(peer, 0, count)));
    }
  });
}

}  // namespace
}  // namespace fsdp::test
