// How the adapter sees the operations of a model. LibTorch's forward methods are not virtual and have no hooks, but
// each operation passes through its dispatcher, where three keys above autograd are unclaimed.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <span>
#include <string_view>

#include "tensors.h"

namespace fsdp::libtorch::detail {

/// Sharded parameters and their views have this key.
inline constexpr c10::DispatchKey kParameterKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;
/// A thread has this key during a call of a model that has mixed precision or SyncBN.
inline constexpr c10::DispatchKey kCallKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
/// A thread has this key inside without_memory, and so do the tensors that it makes there.
inline constexpr c10::DispatchKey kDeferringKey = c10::DispatchKey::DeferredInit;

/// Registers the kernels of the first two keys, once.
void register_operators();

/// Makes a library of kernels for a key. With "_" for its namespace, it takes the key's fallback.
inline torch::Library kernels_for(const char* name_space, c10::DispatchKey key) {
  return {torch::Library::IMPL, name_space, key, __FILE__, __LINE__};
}

/// One operation, as a boxed kernel gets it.
struct Operation {
  /// Returns a name such as "add_", without its namespace and its overload.
  std::string_view name() const {
    const std::string_view full = op.schema().name();
    return full.substr(full.rfind(':') + 1);
  }

  bool is_any_of(std::initializer_list<std::string_view> names) const { return std::ranges::count(names, name()) > 0; }

  std::span<c10::IValue> arguments() const { return std::span(stack).last(op.schema().arguments().size()); }

  bool writes_argument(size_t index) const {
    const c10::AliasInfo* alias = op.schema().arguments()[index].alias_info();
    return alias != nullptr && alias->isWrite();
  }

  /// Whether it only makes views. One that may have to copy instead, as reshape does, calls another operation for that.
  bool makes_views() const {
    return !op.schema().is_mutable() && !arguments().empty() && op.schema().arguments()[0].alias_info() != nullptr;
  }

  /// Whether it looks at nothing but the shapes and the types of its arguments.
  bool ignores_values() const {
    return name().ends_with("_like") || name().starts_with("new_") ||
           is_any_of({"_has_compatible_shallow_copy_type", "is_pinned", "is_same_size", "is_set_to", "result_type"});
  }

  /// Shows `visit` each tensor among the arguments, with that argument's index.
  template <class Visit>
  void for_each_tensor(const Visit& visit) const {
    const std::span<c10::IValue> all = arguments();
    for (size_t index = 0; index < all.size(); ++index) {
      if (all[index].isTensor()) visit(all[index].toTensor(), index);
      if (!all[index].isList()) continue;
      for (const c10::IValue& each : all[index].toListRef()) {
        if (each.isTensor()) visit(each.toTensor(), index);
      }
    }
  }

  /// Runs the operation's kernels for the keys below `key`.
  void go_on_after(c10::DispatchKey key) const {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), &stack);
  }

  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;
};

template <void (*kKernel)(const Operation&)>
void call_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  kKernel({op, keys, *stack});
}

template <void (*kKernel)(const Operation&)>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<&call_kernel<kKernel>>();
}

}  // namespace fsdp::libtorch::detail
