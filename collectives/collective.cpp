#include "collectives/collective.h"

#include <algorithm>

#include "runtime/hash.h"

namespace fsdp {

std::string_view to_string(Operation operation) {
  switch (operation) {
    case Operation::kAllGather: return "all_gather";
    case Operation::kReduceScatter: return "reduce_scatter";
    case Operation::kAllReduce: return "all_reduce";
    case Operation::kBroadcast: return "broadcast";
    case Operation::kSendReceive: return "send_receive";
    case Operation::kBarrier: return "barrier";
  }
  return "an unknown operation";
}

Label::Label(std::string_view text) : size_(static_cast<uint8_t>(std::min(text.size(), text_.size()))) {
  if (text.empty()) return;
  hash_ = derive_key(0, text);
  text.copy(text_.data(), size_);
  if (text.size() == size_) return;
  constexpr std::string_view kGap = "...";
  const size_t kept = (size_ - kGap.size()) / 2;
  kGap.copy(&text_[kept], kGap.size());
  text.copy(&text_[kept + kGap.size()], kept, text.size() - kept);
}

}  // namespace fsdp
