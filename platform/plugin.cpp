#include "platform/plugin.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "platform/driver.h"
#include "runtime/check.h"
#include "runtime/modules.h"

namespace fsdp {
namespace {

std::filesystem::path find_plugin() {
  const char* chosen = std::getenv("FSDP_CUDA_PLUGIN");
  if (chosen != nullptr && *chosen != '\0') return std::filesystem::absolute(chosen);

  // This check comes first, because loading CUDA's libraries is slow even where they have nothing to run on.
  require(has_nvidia_driver(), "no NVIDIA driver is installed (libcuda.so.1 cannot be loaded)");
  Path path = module_path("libfsdp_cuda.so");
  require(std::filesystem::exists(path),
          "this build has no CUDA back end: {} is missing (build it with scripts/demo or -DFSDP_CUDA=ON, or name "
          "the file in FSDP_CUDA_PLUGIN)",
          path.string());
  return path;
}

}  // namespace

const Plugin& load_cuda_plugin() {
  const std::filesystem::path path = find_plugin();
  // The module is never closed: exceptions that it threw, and the threads of its libraries, outlive any object of ours.
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (module == nullptr) {
    fail("the CUDA back end cannot be loaded ({}; add a missing library's folder to LD_LIBRARY_PATH, or build again)",
         dlerror());
  }
  const auto* plugin = static_cast<const Plugin*>(dlsym(module, kPluginSymbol));
  if (plugin == nullptr || std::string_view(plugin->version) != FSDP_VERSION) {
    fail("{} is not the CUDA back end of fsdp {}", path.string(), FSDP_VERSION);
  }
  return *plugin;
}

}  // namespace fsdp
