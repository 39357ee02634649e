#include "runtime/cuda/gpu_clock.h"

#include <cmath>

#include "runtime/cuda/check.h"

namespace fsdp {
namespace {

/// Milliseconds in fp32 resolve a microsecond for about this long.
constexpr int64_t kOriginLifeNs = 8'000'000'000;

class TimedEvent {
 public:
  explicit TimedEvent(cudaStream_t stream) {
    cudaEvent_t made = nullptr;
    check(cudaEventCreateWithFlags(&made, cudaEventDefault), "cudaEventCreateWithFlags");
    handle_.reset(made);
    check(cudaEventRecord(made, stream), "cudaEventRecord");
  }

  void wait() const { check(cudaEventSynchronize(handle_.get()), "work on the GPU"); }

  int64_t nanoseconds_since(const TimedEvent& earlier) const {
    wait();
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, earlier.handle_.get(), handle_.get()), "cudaEventElapsedTime");
    return std::llround(1e6 * milliseconds);
  }

 private:
  struct Destroy {
    void operator()(cudaEvent_t event) const noexcept { discard(cudaEventDestroy(event)); }
  };

  std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, Destroy> handle_;
};

}  // namespace

struct GpuClock::Origin {
  explicit Origin(cudaStream_t idle) : event(idle) {
    event.wait();
    nanoseconds = steady_nanoseconds();
  }

  TimedEvent event;
  int64_t nanoseconds;
};

namespace {

class GpuStamp final : public Stamp {
 public:
  GpuStamp(std::shared_ptr<const GpuClock::Origin> origin, cudaStream_t stream)
      : origin_(std::move(origin)), event_(stream) {}

  int64_t nanoseconds() const override { return origin_->nanoseconds + event_.nanoseconds_since(origin_->event); }

 private:
  std::shared_ptr<const GpuClock::Origin> origin_;
  TimedEvent event_;
};

}  // namespace

GpuClock::~GpuClock() {
  if (idle_ != nullptr) discard(cudaStreamDestroy(idle_));
}

std::unique_ptr<Stamp> GpuClock::stamp(cudaStream_t stream) {
  if (idle_ == nullptr)
    check(cudaStreamCreateWithPriority(&idle_, cudaStreamNonBlocking, 0), "cudaStreamCreateWithPriority");
  if (!origin_ || steady_nanoseconds() - origin_->nanoseconds > kOriginLifeNs)
    origin_ = std::make_shared<Origin>(idle_);
  return std::make_unique<GpuStamp>(origin_, stream);
}

}  // namespace fsdp
