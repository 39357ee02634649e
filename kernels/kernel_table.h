#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

#include "fsdp/core/error.h"
#include "kernels/call.h"

namespace fsdp::kernels {

/// A back end's kernels, by the names of their calls. Each kernel gets a `Where` beside its call.
///
/// The key is a name, and not the address of anything, because the CUDA back end is a module with its own symbols.
template <class Where>
class BasicKernelTable {
 public:
  using Kernel = void (*)(const Where& where, const void* arguments);

  /// Adds a kernel for each call of an operation: `Run()(where, call)`. If one is missing, this does not compile.
  template <class Run, class... Calls>
  void add(call::List<Calls...> /*calls*/) {
    (insert(Calls::kName, invoke<Run, Calls>), ...);
  }

  Kernel find(std::string_view name) const {
    const auto found = kernels_.find(name);
    if (found != kernels_.end()) return found->second;
    throw Error("this back end has no kernel named " + std::string(name) +
                ". List its call in its operation's calls.h, and build the library and its modules together");
  }

 private:
  template <class Run, class Call>
  static void invoke(const Where& where, const void* arguments) {
    Run()(where, *static_cast<const Call*>(arguments));
  }

  void insert(std::string_view name, Kernel kernel) {
    if (!kernels_.emplace(name, kernel).second) throw Error("two kernels are named " + std::string(name));
  }

  std::unordered_map<std::string_view, Kernel> kernels_;
};

}  // namespace fsdp::kernels
