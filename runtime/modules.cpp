#include "runtime/modules.h"

#include <dlfcn.h>
#include <link.h>

#include <climits>

#include "runtime/check.h"

namespace fsdp {

std::filesystem::path module_path(std::string_view file_name) {
  Dl_info symbol{};
  void* found = nullptr;
  require(dladdr1(reinterpret_cast<void*>(&module_path), &symbol, &found, RTLD_DL_LINKMAP) != 0,
          "cannot tell where fsdp is installed, to load {}", file_name);
  // The executable has no name here. The loader's own record of a library's folder outlasts a change of directory.
  const bool in_executable = *static_cast<link_map*>(found)->l_name == '\0';
  std::string origin(PATH_MAX, '\0');
  const std::filesystem::path folder = !in_executable && dlinfo(found, RTLD_DI_ORIGIN, origin.data()) == 0
                                           ? std::filesystem::canonical(origin.c_str())
                                           : std::filesystem::read_symlink("/proc/self/exe").parent_path();
  return folder.parent_path() / "lib/fsdp" / file_name;
}

}  // namespace fsdp
