#include "collectives/checks.h"

namespace fsdp::selftest {
namespace {

/// The size of one rank's part is odd, so that no part but the first is aligned.
int64_t part(const Bench& b, const Communicator& ranks) { return b.rows * b.rows / 4 / ranks.size() | 1; }
int64_t whole(const Bench& b, const Communicator& ranks) { return part(b, ranks) * ranks.size(); }

/// Orders `call` with the compute stream, where the bench writes inputs and reads outputs.
Operation between_computes(Bench& b, Communicator& ranks, const Tensor& output, const std::function<Event()>& call) {
  const auto enqueue = [&b, &ranks, call] {
    Stream& compute = b.backend.device().compute();
    ranks.stream().follow(compute);
    compute.wait(call());
  };
  return {enqueue, {output}};
}

Operation all_gather(Bench& b, Communicator& ranks) {
  const Tensor shard = b.random({part(b, ranks)});
  const Tensor full = b.zeros({whole(b, ranks)});
  return between_computes(b, ranks, full, [=, &ranks] { return ranks.all_gather(full, shard); });
}

Operation reduce_scatter(Bench& b, Communicator& ranks) {
  const Tensor full = b.random({whole(b, ranks)});
  const Tensor shard = b.random_floats({part(b, ranks)});
  const ReduceScatterOptions options{.factor = 0.5F, .add = true};
  Operation operation =
      between_computes(b, ranks, shard, [=, &ranks] { return ranks.reduce_scatter(shard, full, options); });
  operation.inputs = {full.slice(0, full.numel() - shard.numel())};
  return operation;
}

template <Reduction kReduction>
Operation all_reduce(Bench& b, Communicator& ranks) {
  const Tensor values = b.random({whole(b, ranks)});
  return between_computes(b, ranks, values, [=, &ranks] { return ranks.all_reduce(values, kReduction); });
}

Operation broadcast(Bench& b, Communicator& ranks) {
  const Tensor values = b.random({whole(b, ranks)});
  return between_computes(b, ranks, values, [=, &ranks] { return ranks.broadcast(values, ranks.size() - 1); });
}

Operation ring(Bench& b, Communicator& ranks) {
  const Tensor sent = b.random({whole(b, ranks)});
  const Tensor received = b.zeros(sent.shape());
  const int next = (ranks.rank() + 1) % ranks.size();
  const int previous = (ranks.rank() + ranks.size() - 1) % ranks.size();
  return between_computes(b, ranks, received,
                          [=, &ranks] { return ranks.send_receive(sent, next, received, previous); });
}

}  // namespace

std::vector<Check> collective_checks(Communicator& ranks) {
  const auto on_ranks = [&ranks](Operation (*prepare)(Bench&, Communicator&)) {
    return [&ranks, prepare](Bench& b) { return prepare(b, ranks); };
  };
  return {{"all_gather", on_ranks(all_gather)},
          {"reduce_scatter", on_ranks(reduce_scatter)},
          {"all_reduce sum", on_ranks(all_reduce<Reduction::kSum>)},
          {"all_reduce max", on_ranks(all_reduce<Reduction::kMax>)},
          {"broadcast", on_ranks(broadcast)},
          {"send_receive", on_ranks(ring)}};
}

}  // namespace fsdp::selftest
