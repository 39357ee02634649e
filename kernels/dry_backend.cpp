#include "kernels/dry_backend.h"

#include "kernels/cpu/workspace.h"
#include "kernels/cuda/workspace.h"

namespace fsdp {

void DryBackend::launch(Stream& /*stream*/, const kernels::call::Any& call) {
  const bool on_cpu = device_.space() == Space::kHost;
  device_.pool(Use::kWorkspace)
      .reserve(on_cpu ? kernels::cpu::workspace_bytes(cpu_, call) : kernels::cuda::workspace_bytes(call));
}

}  // namespace fsdp
