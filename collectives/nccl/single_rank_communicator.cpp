#include "collectives/nccl/single_rank_communicator.h"

#include "collectives/nccl/fold.h"

namespace fsdp {
namespace {

class SingleRankCommunicator final : public Communicator {
 public:
  SingleRankCommunicator(CudaDevice& device, std::unique_ptr<Communicator> host, bool deterministic)
      : Communicator(0, 1, Space::kDevice),
        device_(device),
        host_(std::move(host)),
        deterministic_(deterministic),
        stream_(device.context(), CudaStream::Priority::kHigh) {}

  Stream& stream() override { return stream_; }
  bool deterministic() const override { return deterministic_; }
  Communicator& host() override { return *host_; }
  void abort(std::string_view reason) noexcept override { host_->abort(reason); }
  void throw_if_aborted() override { host_->throw_if_aborted(); }

  std::unique_ptr<Communicator> split(int color, int key) override {
    std::unique_ptr<Communicator> group = host_->split(color, key);
    return group ? make_single_rank_communicator(device_, std::move(group), deterministic_) : nullptr;
  }

 private:
  void enqueue(Collective collective) override {
    host_->throw_if_aborted();
    const Elements& input = collective.input;
    const Elements& output = collective.output;
    // A sum starts from +0, so even that of one rank changes a -0.
    const bool sums = collective.operation == Operation::kReduceScatter ||
                      (collective.operation == Operation::kAllReduce && collective.reduction == Reduction::kSum);
    if (sums) {
      fold(device_, stream_, output, RankParts::single(input), Reduction::kSum, collective.scatter);
    } else if (output.data != input.data) {
      stream_.copy(output.data, input.data, output.bytes());
    }
  }

  CudaDevice& device_;
  std::unique_ptr<Communicator> host_;
  bool deterministic_;
  CudaStream stream_;
};

}  // namespace

std::unique_ptr<Communicator> make_single_rank_communicator(CudaDevice& device, std::unique_ptr<Communicator> host,
                                                            bool deterministic) {
  return std::make_unique<SingleRankCommunicator>(device, std::move(host), deterministic);
}

}  // namespace fsdp
