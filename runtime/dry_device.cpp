#include "runtime/dry_device.h"

#include <cmath>
#include <cstdlib>
#include <cstring>

#include "runtime/arithmetic.h"

namespace fsdp {

/// The times, in seconds, at which the resources that all streams share are next free.
struct DryDevice::Clocks {
  Rates rates;
  double host = 0, link = 0, network = 0, disk = 0;
};

namespace {

/// This allocator's addresses are valid in no process, so that using one crashes instead of reading something else.
class DryAllocator final : public Allocator {
 public:
  /// With `readable_scalars`, the smallest segments are real zeros, since the host reads results from those.
  DryAllocator(Space space, uintptr_t first, bool readable_scalars)
      : space_(space), next_(first), end_(first + kRoom), real_bytes_(readable_scalars ? Pool::kMinSegmentBytes : 0) {}

  static constexpr uintptr_t kRoom = uintptr_t{1} << 60;

  Space space() const override { return space_; }

  std::byte* allocate(int64_t bytes) override {
    if (bytes <= real_bytes_) return static_cast<std::byte*>(std::calloc(real_bytes_, 1));
    const auto rounded = static_cast<uintptr_t>(round_up(bytes, Pool::kAlignment));
    if (rounded > end_ - next_) return nullptr;
    next_ += rounded;
    return reinterpret_cast<std::byte*>(next_ - rounded);  // NOLINT(performance-no-int-to-ptr)
  }

  void deallocate(std::byte* data, int64_t bytes) noexcept override {
    if (bytes <= real_bytes_) std::free(data);
  }

 private:
  Space space_;
  uintptr_t next_, end_;
  int64_t real_bytes_;
};

/// A point in simulated time.
class DryTime final : public Event::State, public Stamp {
 public:
  DryTime(std::shared_ptr<DryDevice::Clocks> clocks, double seconds) : clocks_(std::move(clocks)), seconds_(seconds) {}

  double seconds() const { return seconds_; }
  bool ready() const override { return clocks_->host >= seconds_; }
  void wait() const override { clocks_->host = std::max(clocks_->host, seconds_); }
  int64_t nanoseconds() const override { return std::llround(std::min(seconds_, kLatest) * 1e9); }

 private:
  static constexpr double kLatest = 9e9;  // The most seconds that 64 bits of nanoseconds hold.

  std::shared_ptr<DryDevice::Clocks> clocks_;
  double seconds_;
};

class DryStream final : public Stream {
 public:
  enum class Runs : uint8_t { kInline, kOnDevice, kOnHostThread };

  DryStream(std::shared_ptr<DryDevice::Clocks> clocks, Runs runs) : clocks_(std::move(clocks)), runs_(runs) {}

  Event record() override { return {std::make_shared<DryTime>(clocks_, now()), *this, ++records_}; }
  std::unique_ptr<Stamp> stamp() override { return std::make_unique<DryTime>(clocks_, now()); }

  void wait(const Event& event) override {
    if (const auto* time = dynamic_cast<const DryTime*>(event.state())) advance_to(time->seconds());
  }

  void call(std::function<void()> /*task*/) override {}
  void copy(void* /*to*/, const void* /*from*/, int64_t /*bytes*/) override {}
  bool asynchronous() const override { return runs_ != Runs::kInline; }

  void account(const Work& work) override {
    const Rates& rates = clocks_->rates;
    const auto bytes = static_cast<double>(work.bytes);
    switch (work.activity) {
      case Activity::kMatmul:
      case Activity::kKernels:
      case Activity::kOptimizer: {
        const double memory_rate = runs_ == Runs::kOnHostThread ? rates.host_bytes : rates.memory_bytes;
        return advance_to(now() + rates.launch_seconds + work.flops / rates.flops + bytes / memory_rate);
      }
      case Activity::kCommunication:
        advance_to(now() + rates.call_seconds);
        return send(clocks_->link, work.bytes, rates.link_bytes);
      case Activity::kTransfer: return advance_to(now() + bytes / rates.host_bytes);
      case Activity::kDisk: return queue_for(clocks_->disk, bytes / rates.disk_bytes);
      case Activity::kData:
      case Activity::kMark: return;
    }
  }

  void send(double& link, int64_t bytes, double rate) {
    constexpr int64_t kChunkBytes = 32 << 10;  // A smaller message slips in between the chunks of a large one.
    const double seconds = static_cast<double>(bytes) / rate;
    bytes < kChunkBytes ? advance_to(now() + seconds) : queue_for(link, seconds);
  }

 private:
  /// No work starts before the host has enqueued it.
  double now() const { return std::max(seconds_, clocks_->host); }

  void advance_to(double seconds) {
    seconds_ = std::max(now(), seconds);
    if (runs_ == Runs::kInline) clocks_->host = seconds_;
  }

  void queue_for(double& resource, double seconds) {
    resource = std::max(resource, now()) + seconds;
    advance_to(resource);
  }

  std::shared_ptr<DryDevice::Clocks> clocks_;
  Runs runs_;
  double seconds_ = 0;
  uint64_t records_ = 0;
};

}  // namespace

Rates Rates::of_cpu(int threads) {
  return {.flops = 100e9 * threads,
          .memory_bytes = 20e9 * std::sqrt(threads),
          .link_bytes = 5e9,
          .network_bytes = 1e9,
          .launch_seconds = 1e-6,
          .call_seconds = 5e-6};
}

Rates Rates::of_gpu(bool half_precision) {
  return {.flops = half_precision ? 600e12 : 50e12,
          .memory_bytes = 2.5e12,
          .link_bytes = 300e9,
          .network_bytes = 25e9,
          .launch_seconds = 4e-6,
          .call_seconds = 20e-6};
}

DryDevice::DryDevice(Space space, const Rates& rates)
    : DryDevice(std::make_shared<DryAllocator>(space, DryAllocator::kRoom, false), rates) {}

DryDevice::DryDevice(const std::shared_ptr<Allocator>& own, const Rates& rates)
    : Device(own, std::make_shared<DryAllocator>(Space::kHost, 2 * DryAllocator::kRoom, true)),
      addresses_(own),
      clocks_(std::make_shared<Clocks>(Clocks{rates})),
      compute_(space() == Space::kHost ? make_inline_stream() : DryDevice::make_stream()) {}

DryDevice::~DryDevice() = default;

std::unique_ptr<Stream> DryDevice::make_stream() {
  return std::make_unique<DryStream>(clocks_, DryStream::Runs::kOnDevice);
}

std::unique_ptr<Stream> DryDevice::make_host_stream() {
  return std::make_unique<DryStream>(clocks_, DryStream::Runs::kOnHostThread);
}

std::unique_ptr<Stream> DryDevice::make_inline_stream() {
  return std::make_unique<DryStream>(clocks_, DryStream::Runs::kInline);
}

void DryDevice::download(void* to, const void* /*from*/, int64_t bytes) {
  compute_->synchronize();
  if (bytes > 0) std::memset(to, 0, bytes);
}

void DryDevice::send_over_network(Stream& stream, int64_t bytes) {
  network_bytes_ += bytes;
  if (timeline().recording())
    dynamic_cast<DryStream&>(stream).send(clocks_->network, bytes, clocks_->rates.network_bytes);
}

std::byte* DryDevice::invent_addresses(int64_t bytes) { return addresses_->allocate(std::max<int64_t>(bytes, 1)); }

}  // namespace fsdp
