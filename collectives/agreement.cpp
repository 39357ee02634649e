#include "collectives/agreement.h"

#include <array>

#include "runtime/check.h"

namespace fsdp {

std::string broadcast_text(Communicator& host, std::string text, int root, std::string_view label) {
  std::array<int64_t, 1> length{std::ssize(text)};
  host.broadcast(Tensor::borrow(length), root, label).wait();
  text.resize(length[0]);
  host.broadcast(Tensor::borrow(text.data(), length[0], DType::kUInt8), root, label).wait();
  return text;
}

void require_agreement(Communicator& host, std::string_view what, const std::string& value) {
  const std::string first = broadcast_text(host, value, 0, what);
  const auto other = first_complaint(host, value == first ? std::nullopt : std::optional(value), what);
  if (!other) return;
  fail("the ranks disagree on {}: rank 0 has {}, but rank {} has {}. Give every rank the same options and files", what,
       first, other->rank, other->text);
}

std::string Complaint::describe() const { return unanimous ? text : fmt::format("on rank {}, {}", rank, text); }

std::optional<Complaint> first_complaint(Communicator& host, const std::optional<std::string>& own,
                                         std::string_view label) {
  // The lowest rank with a complaint has the most ranks from itself on.
  std::array<int32_t, 2> most{own ? host.size() - host.rank() : 0, own ? 0 : 1};
  host.all_reduce(Tensor::borrow(most), Reduction::kMax, label).wait();
  if (most[0] == 0) return std::nullopt;
  const int rank = host.size() - most[0];
  return Complaint{rank, broadcast_text(host, own.value_or(""), rank, label), most[1] == 0};
}

void together(Communicator& host, std::string_view label, const std::function<void()>& action) {
  std::optional<std::string> failure;
  try {
    action();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  const std::optional<Complaint> first = first_complaint(host, failure, label);
  if (first) throw Error(first->describe());
}

}  // namespace fsdp
