// NVRTC inside the real CUDA module, which needs no GPU. scripts/test-wheels does the same with NVIDIA's wheels.
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <nvrtc.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

namespace fsdp::test {
namespace {

#define FSDP_FUNCTION_IN(module, name) reinterpret_cast<decltype(&(name))>(dlsym(module, #name))

/// Copies NVRTC into a folder that the loader does not search, as a wheel's is, and returns that folder.
std::filesystem::path copy_nvrtc() {
  namespace fs = std::filesystem;
  const fs::path library = fs::canonical(FSDP_NVRTC_LIBRARY);
  fs::remove_all(FSDP_WORK_FOLDER);
  fs::create_directories(FSDP_WORK_FOLDER);
  fs::path folder = fs::canonical(FSDP_WORK_FOLDER);
  fs::copy_file(library, folder / "libnvrtc.so");
  for (const fs::directory_entry& entry : fs::directory_iterator(library.parent_path())) {
    const fs::path& file = entry.path();
    if (file.filename().string().starts_with("libnvrtc-builtins.so.")) fs::copy_file(file, folder / file.filename());
  }
  return folder;
}

std::string memory_map() {
  std::ostringstream text;
  text << std::ifstream("/proc/self/maps").rdbuf();
  return text.str();
}

TEST(Nvrtc, CompilesAKernelInsideTheRealModuleWithTheBuiltinsBesideIt) {
  const std::filesystem::path folder = copy_nvrtc();
  ASSERT_NE(dlopen((folder / "libnvrtc.so").c_str(), RTLD_NOW | RTLD_LOCAL), nullptr) << dlerror();
  void* module = dlopen(FSDP_REAL_PLUGIN, RTLD_NOW | RTLD_LOCAL);
  ASSERT_NE(module, nullptr) << dlerror();
  const auto load = reinterpret_cast<void (*)()>(dlsym(module, "fsdp_load_nvrtc"));
  ASSERT_NE(load, nullptr);
  load();
  EXPECT_NE(memory_map().find(folder.string() + "/libnvrtc-builtins.so."), std::string::npos);
  std::filesystem::remove_all(folder);

  const char* source = R"(extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; })";
  const char* option = "--gpu-architecture=sm_90";
  nvrtcProgram program = nullptr;
  ASSERT_EQ(FSDP_FUNCTION_IN(module, nvrtcCreateProgram)(&program, source, "twice.cu", 0, nullptr, nullptr),
            NVRTC_SUCCESS);
  ASSERT_EQ(FSDP_FUNCTION_IN(module, nvrtcCompileProgram)(program, 1, &option), NVRTC_SUCCESS);
  size_t bytes = 0;
  ASSERT_EQ(FSDP_FUNCTION_IN(module, nvrtcGetCUBINSize)(program, &bytes), NVRTC_SUCCESS);
  std::string cubin(bytes, '\0');
  ASSERT_EQ(FSDP_FUNCTION_IN(module, nvrtcGetCUBIN)(program, cubin.data()), NVRTC_SUCCESS);
  EXPECT_TRUE(cubin.starts_with("\177ELF"));
  EXPECT_NE(cubin.find(".text.twice"), std::string::npos);
  FSDP_FUNCTION_IN(module, nvrtcDestroyProgram)(&program);
}

}  // namespace
}  // namespace fsdp::test
