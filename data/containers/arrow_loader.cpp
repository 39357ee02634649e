#include <dlfcn.h>

#include "data/containers/arrow_module.h"
#include "io/file.h"
#include "runtime/check.h"
#include "runtime/modules.h"

namespace fsdp::data {

void arrow_to_json_lines(std::string_view bytes, Format format, const std::string& name, const Writer& write) {
  const std::string_view kind = format == Format::kParquet ? "Parquet" : "Arrow";
  const Path path = module_path("libfsdp_arrow.so");
  require(present(path), "{} is {}, and this build lacks Apache Arrow. Add it with scripts/add-arrow in fsdp's sources",
          name, kind);
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* function = module != nullptr ? dlsym(module, "fsdp_arrow_to_json_lines") : nullptr;
  if (function == nullptr) {
    fail("{} is {}, and Apache Arrow cannot be loaded ({}). Run scripts/add-arrow in fsdp's sources", name, kind,
         dlerror());
  }
  try {
    reinterpret_cast<decltype(&fsdp_arrow_to_json_lines)>(function)(bytes, format, write);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    const std::string_view reason = error.what();
    fail("{} cannot be read as {}: {}. Write or fetch it again", name, kind,
         reason.substr(0, reason.substr(0, reason.find('\n')).find_last_not_of(". ") + 1));
  }
}

}  // namespace fsdp::data
