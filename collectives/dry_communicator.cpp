#include "collectives/dry_communicator.h"

#include "collectives/nccl/staging.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"

namespace fsdp {
namespace {

class DryCommunicator final : public Communicator {
 public:
  DryCommunicator(DryDevice& device, const DryRanks& ranks, Space space)
      : Communicator(ranks.rank, ranks.size, space),
        device_(device),
        ranks_(ranks),
        stream_(space == Space::kDevice || ranks.background ? device.make_stream() : device.make_inline_stream()) {
    if (space == Space::kHost) return;
    host_ = std::make_unique<DryCommunicator>(device, ranks, Space::kHost);
    staging_.emplace(device, *stream_, ranks.size, ranks.deterministic);
  }

  Stream& stream() override { return *stream_; }
  bool deterministic() const override { return !host_ || ranks_.deterministic; }
  Communicator& host() override { return host_ ? *host_ : *this; }
  void abort(std::string_view /*reason*/) noexcept override {}
  void note_failure(std::string_view /*site*/) noexcept override {}
  void throw_if_aborted() override {}

  std::unique_ptr<Communicator> split(int /*color*/, int /*key*/) override {
    fail("a dry run cannot split its ranks by color. Use groups of consecutive ranks");
  }
  std::unique_ptr<Communicator> consecutive(int size) override { return part(rank() % size, size, ranks_.per_host); }
  std::unique_ptr<Communicator> strided(int stride) override {
    return part(rank() / stride, size() / stride, std::max(ranks_.per_host / stride, 1));
  }

  std::shared_ptr<std::byte> share_memory(int64_t bytes) override {
    if (host_ || !ranks_.one_host()) return nullptr;
    return {device_.invent_addresses(bytes), [](std::byte* /*data*/) {}};
  }

 private:
  void enqueue(Collective collective) override {
    if (staging_) staging_->prepare(collective);
    if (!ranks_.one_host()) device_.send_over_network(*stream_, bytes_to_other_hosts(collective));
  }

  /// A part that is gathered goes to each other host once, as one that NCCL sums does, or in fp32 one that hosts sum.
  /// Sums in rank order send a part to every rank.
  int64_t bytes_to_other_hosts(const Collective& collective) const {
    const int64_t hosts = ceil_div(size(), ranks_.per_host) - 1;
    const int64_t bytes = collective.input.bytes();
    int64_t summers = staging_ && !staging_->folds(collective) ? hosts : size() - ranks_.per_host;
    if (!staging_ && collective.by_hosts && ranks_.per_host > 1)
      summers = hosts * size_of(DType::kFloat32) / size_of(collective.input.dtype);
    switch (collective.operation) {
      case Operation::kAllGather: return bytes * hosts;
      case Operation::kReduceScatter: return bytes / size() * summers;
      case Operation::kAllReduce: return bytes / size() * (summers + hosts);
      default: return 0;  // No step sends much by the other operations.
    }
  }

  std::unique_ptr<Communicator> part(int rank, int size, int per_host) const {
    DryRanks ranks = ranks_;
    ranks.rank = rank;
    ranks.size = size;
    ranks.per_host = per_host;
    return std::make_unique<DryCommunicator>(device_, ranks, host_ ? Space::kDevice : Space::kHost);
  }

  DryDevice& device_;
  DryRanks ranks_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Communicator> host_;  // Only a GPU's communicator has this and the staging.
  std::optional<NcclStaging> staging_;
};

}  // namespace

std::unique_ptr<Communicator> make_dry_communicator(DryDevice& device, const DryRanks& ranks) {
  return std::make_unique<DryCommunicator>(device, ranks, device.space());
}

}  // namespace fsdp
