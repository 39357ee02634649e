// Stands in for the module's functions, and passes their calls on.
#include <dlfcn.h>

#include "kernels/cpu/onednn_module.h"
#include "runtime/check.h"
#include "runtime/modules.h"

namespace fsdp::kernels::cpu {
namespace {

const OneDnnModule& load() {
  // Binding deeply also bypasses a program's own malloc, and sanitizers refuse it, so it is only for where it is
  // needed.
  const bool another_is_linked = dlsym(RTLD_DEFAULT, "dnnl_version") != nullptr;
  const std::filesystem::path path = module_path("libfsdp_onednn.so");
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | (another_is_linked ? RTLD_DEEPBIND : 0));
  const void* functions = module != nullptr ? dlsym(module, "fsdp_onednn") : nullptr;
  if (functions == nullptr) fail("the CPU's matmuls cannot be loaded ({}). Install fsdp whole, and oneDNN", dlerror());
  return *static_cast<const OneDnnModule*>(functions);
}

const OneDnnModule& onednn() {
  static const OneDnnModule& loaded = load();
  return loaded;
}

}  // namespace

void multiply(const Gemm& gemm, int threads) { onednn().multiply(gemm, threads); }

bool has_bf16_matmul() { return onednn().has_bf16_matmul(); }

bool try_multiply_as(DType dtype, const Gemm& gemm, int threads) {
  return onednn().try_multiply_as(dtype, gemm, threads);
}

std::unique_ptr<ConvolutionPlan> plan_convolution(const call::ConvolutionShape& shape, call::Convolution::Pass pass) {
  return onednn().plan_convolution(shape, pass);
}

}  // namespace fsdp::kernels::cpu
