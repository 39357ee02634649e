// NVRTC inside the real CUDA module, which needs no GPU. scripts/test-wheels does the same with NVIDIA's wheels.
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <nvrtc.h>

#include <string>

namespace fsdp::test {
namespace {

#define FSDP_FUNCTION_IN(module, name) reinterpret_cast<decltype(&(name))>(dlsym(module, #name))

TEST(Nvrtc, CompilesAKernelInsideTheRealModule) {
  void* module = dlopen(FSDP_REAL_PLUGIN, RTLD_NOW | RTLD_LOCAL);
  ASSERT_NE(module, nullptr) << dlerror();
  const auto load = reinterpret_cast<void (*)()>(dlsym(module, "fsdp_load_nvrtc"));
  ASSERT_NE(load, nullptr);
  load();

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
