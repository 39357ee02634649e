#include "runtime/stream.h"

#include <chrono>

namespace fsdp {
namespace {

class HostStamp final : public Stamp {
 public:
  explicit HostStamp(Stream& stream) {
    stream.call([time = time_] { *time = steady_nanoseconds(); });
    passed_ = stream.record();
  }

  int64_t nanoseconds() const override {
    passed_.wait();
    return *time_;
  }

 private:
  std::shared_ptr<int64_t> time_ = std::make_shared<int64_t>();
  Event passed_;
};

}  // namespace

std::unique_ptr<Stamp> Stream::stamp() { return std::make_unique<HostStamp>(*this); }

int64_t steady_nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace fsdp
