#include "collectives/nccl/nccl_communicator.h"

#include <cstdlib>

#include "collectives/nccl/operations.h"
#include "collectives/nccl/single_rank_communicator.h"
#include "collectives/nccl/watchdog.h"
#include "runtime/check.h"
#include "runtime/cuda/nvtx.h"

namespace fsdp {
namespace {

bool nccl_orders_launches() {
  const char* setting = std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
  int version = 0;
  return setting != nullptr && std::string_view(setting) == "1" && ncclGetVersion(&version) == ncclSuccess &&
         version >= NCCL_VERSION(2, 26, 0);
}

/// What a communicator shares with those split from it.
struct Family {
  Family(CudaDevice& owner, const CommunicatorOptions& options, bool in_rank_order)
      : device(owner), timeout(options.timeout), deterministic(in_rank_order), watchdog(owner.context(), timeout) {}

  CudaDevice& device;
  Seconds timeout;
  bool deterministic;
  bool chained = !nccl_orders_launches();
  Event last_call;
  Watchdog watchdog;
};

/// The same call, for ranks to compare without moving anything.
Collective without_elements(Collective collective) {
  for (Elements* elements : {&collective.input, &collective.output}) {
    *elements = {.dtype = elements->dtype, .numel_elsewhere = elements->numel};
  }
  return collective;
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::shared_ptr<Family> family, std::unique_ptr<Communicator> host)
      : Communicator(host->rank(), host->size(), Space::kDevice),
        family_(std::move(family)),
        host_(std::move(host)),
        // Peers wait for these kernels, so they should not queue behind a large one of ours.
        stream_(family_->device.context(), CudaStream::Priority::kHigh),
        handle_(*host_, family_->timeout),
        operations_(family_->device, stream_, handle_, *this, family_->deterministic) {
    family_->watchdog.add(handle_, *host_);
  }

  ~NcclCommunicator() override {
    // Both ways to end NCCL may wait for the peers, without a deadline. So they are first told, or met, on the host.
    const bool unwinding = std::uncaught_exceptions() > exceptions_at_birth_;
    try {
      if (unwinding) host_->abort("an exception ended its work");
      stream_.synchronize();
      if (!unwinding) {
        host_->barrier("closing NCCL");
        handle_.close();
      }
    } catch (const std::exception&) {
      family_->watchdog.give_up(std::current_exception());
    }
    family_->watchdog.remove(handle_);
  }

  Stream& stream() override { return stream_; }
  bool deterministic() const override { return family_->deterministic; }
  Communicator& host() override { return *host_; }
  void abort(std::string_view reason) noexcept override { host_->abort(reason); }
  void throw_if_aborted() override { host_->throw_if_aborted(); }

  /// The group gets a new NCCL id, since ncclCommSplit would need this communicator to be idle.
  std::unique_ptr<Communicator> split(int color, int key) override {
    std::unique_ptr<Communicator> group = host_->split(color, key);
    return group ? connect(family_, std::move(group), *host_) : nullptr;
  }

  static std::unique_ptr<Communicator> connect(const std::shared_ptr<Family>& family,
                                               std::unique_ptr<Communicator> group, Communicator& parent) {
    try {
      if (group->size() == 1) {
        return make_single_rank_communicator(family->device, std::move(group), family->deterministic);
      }
      return std::make_unique<NcclCommunicator>(family, std::move(group));
    } catch (const std::exception& error) {
      parent.abort(error.what());
      throw;
    }
  }

 private:
  void enqueue(Collective collective) override {
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it is a literal.
    const NvtxRange range(to_string(collective.operation).data());
    try {
      const Event agreed = relay(*host_, without_elements(collective));
      stream_.presume(agreed);
      if (family_->chained) stream_.wait(family_->last_call);
      operations_.enqueue(collective);
      family_->last_call = stream_.record();
      family_->watchdog.watch(handle_, {sent_signature(collective), agreed, family_->last_call});
    } catch (const std::exception&) {
      family_->watchdog.give_up(std::current_exception());  // The peers may have begun, and would wait for good.
      throw;
    }
  }

  std::shared_ptr<Family> family_;
  std::unique_ptr<Communicator> host_;
  CudaStream stream_;
  NcclHandle handle_;
  NcclOperations operations_;
  int exceptions_at_birth_ = std::uncaught_exceptions();
};

}  // namespace

std::unique_ptr<Communicator> make_nccl_communicator(CudaDevice& device, Communicator& host,
                                                     const CommunicatorOptions& options, bool deterministic) {
  if (const std::string_view reason = NcclHandle::reason_to_block(); host.size() > 1 && !reason.empty()) {
    options.log.once().warn(fmt::format(
        "NCCL runs in its blocking mode, where the timeout cannot end a rank that hangs while it connects. {}",
        reason));
  }
  return NcclCommunicator::connect(std::make_shared<Family>(device, options, deterministic), host.duplicate(), host);
}

}  // namespace fsdp
