#pragma once

#include <cstddef>
#include <string_view>
#include <type_traits>
#include <vector>

#include "kernels/call.h"

namespace fsdp::kernels::call {

/// A view of a call of any operation, which must outlive it.
class Any {
 public:
  template <class Call>
  explicit Any(const Call& arguments) : arguments_(&arguments), kind_(&kKind<Call>) {
    static_assert(std::is_trivially_copyable_v<Call>, "back ends copy a call as bytes");
  }

  const char* name() const { return kind_->name; }
  /// Returns what a timeline is told about the call. `bytes` are those of its tensors.
  Work work(int64_t bytes) const { return kind_->work(arguments_, bytes); }
  int64_t cpu_workspace(const cpu::Context& context) const { return kind_->cpu_workspace(arguments_, context); }
  int64_t cuda_workspace() const { return kind_->cuda_workspace(arguments_); }

  const void* arguments() const { return arguments_; }
  /// Returns a copy of the arguments, for a kernel that runs later.
  std::vector<std::byte> copy_arguments() const {
    const auto* first = static_cast<const std::byte*>(arguments_);
    return {first, first + kind_->size};
  }

  /// Returns the call if it is a `Call`, and null otherwise.
  template <class Call>
  const Call* get_if() const {
    return std::string_view(name()) == Call::kName ? static_cast<const Call*>(arguments_) : nullptr;
  }

 private:
  struct Kind {
    const char* name;
    size_t size;
    Work (*work)(const void* arguments, int64_t bytes);
    int64_t (*cpu_workspace)(const void* arguments, const cpu::Context& context);
    int64_t (*cuda_workspace)(const void* arguments);
  };

  template <class Call>
  static Work work_of([[maybe_unused]] const void* arguments, int64_t bytes) {
    if constexpr (requires { &Call::flops; }) {
      return {Activity::kMatmul, bytes, static_cast<const Call*>(arguments)->flops()};
    } else if constexpr (requires { Call::kActivity; }) {
      return {Call::kActivity, bytes};
    } else {
      return {Activity::kKernels, bytes};
    }
  }

  template <class Call>
  static int64_t cpu_workspace_of([[maybe_unused]] const void* arguments,
                                  [[maybe_unused]] const cpu::Context& context) {
    if constexpr (requires { &Call::cpu_workspace; }) {
      return static_cast<const Call*>(arguments)->cpu_workspace(context);
    } else {
      return 0;
    }
  }

  template <class Call>
  static int64_t cuda_workspace_of([[maybe_unused]] const void* arguments) {
    if constexpr (requires { &Call::cuda_workspace; }) {
      return static_cast<const Call*>(arguments)->cuda_workspace();
    } else {
      return 0;
    }
  }

  template <class Call>
  static constexpr Kind kKind{Call::kName, sizeof(Call), work_of<Call>, cpu_workspace_of<Call>,
                              cuda_workspace_of<Call>};

  const void* arguments_;
  const Kind* kind_;
};

}  // namespace fsdp::kernels::call
