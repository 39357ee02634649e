#include "kernels/cuda/nvrtc.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <filesystem>
#include <optional>
#include <string>

#include "runtime/check.h"

namespace fsdp::kernels::cuda {
namespace {

std::filesystem::path loaded_nvrtc_file() {
  Dl_info symbol{};
  require(dladdr(reinterpret_cast<void*>(&nvrtcVersion), &symbol) != 0, "cannot tell where libnvrtc is installed");
  return std::filesystem::canonical(symbol.dli_fname);
}

std::string nvrtc_builtins_name() {
  int major = 0;
  int minor = 0;
  require(nvrtcVersion(&major, &minor) == NVRTC_SUCCESS, "nvrtcVersion failed");
  return fmt::format("libnvrtc-builtins.so.{}.{}", major, minor);
}

/// Returns NVRTC's error if it cannot compile an empty kernel.
std::optional<std::string> compile_empty_kernel() {
  nvrtcProgram program = nullptr;
  nvrtcResult status = nvrtcCreateProgram(&program, "__global__ void empty() {}", "empty.cu", 0, nullptr, nullptr);
  if (status != NVRTC_SUCCESS) return nvrtcGetErrorString(status);
  status = nvrtcCompileProgram(program, 0, nullptr);
  nvrtcDestroyProgram(&program);
  if (status != NVRTC_SUCCESS) return nvrtcGetErrorString(status);
  return std::nullopt;
}

/// libnvrtc opens its builtins by name alone and has no RUNPATH, so it misses them in a folder that the loader does not
/// search, such as a Python wheel's. A library of that name that is already loaded satisfies it.
std::optional<std::string> preload_and_try_nvrtc() {
  const std::filesystem::path library = loaded_nvrtc_file();
  const std::filesystem::path builtins = library.parent_path() / nvrtc_builtins_name();
  dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);  // If this fails, the loader may still find them elsewhere.
  const std::optional<std::string> error = compile_empty_kernel();
  if (!error) return std::nullopt;
  return fmt::format("cuDNN needs NVRTC, but {} cannot compile a kernel ({}). Reinstall NVRTC, so that {} is beside it",
                     library.string(), *error, builtins.filename().string());
}

}  // namespace

void load_nvrtc() {
  static const std::optional<std::string> problem = preload_and_try_nvrtc();
  if (problem) fail("{}", *problem);
}

}  // namespace fsdp::kernels::cuda

/// The module exports this so that an installation can be checked on a machine without a GPU.
extern "C" void fsdp_load_nvrtc() { fsdp::kernels::cuda::load_nvrtc(); }
