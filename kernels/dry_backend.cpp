#include "kernels/dry_backend.h"

#include "kernels/any_call.h"

namespace fsdp {

void DryBackend::launch(Stream& /*stream*/, const kernels::call::Any& call) {
  const bool on_cpu = device_.space() == Space::kHost;
  device_.pool(Use::kWorkspace).reserve(on_cpu ? call.cpu_workspace(cpu_) : call.cuda_workspace());
}

}  // namespace fsdp
