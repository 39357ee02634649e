// Compiles the CPU's kernels once for each instruction set, and picks one at run time.
//
// Highway includes this file again for each set, and with it the -inl.h files, which therefore have no include guards
// and no includes of their own. They share one translation unit because parsing Highway costs more than they do.
#include "kernels/cpu/dispatch.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <string_view>
#include <utility>

#include "kernels/cpu/convolution.h"
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/host_math.h"
#include "kernels/cpu/targets.h"
#include "kernels/cpu/workspace.h"
#include "kernels/math/clip.h"
#include "kernels/math/moments.h"
#include "runtime/check.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/dispatch.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

#include "kernels/cpu/lanes-inl.h"
#include "kernels/cpu/memory-inl.h"

#include "kernels/math/activation-inl.h"
#include "kernels/math/optimizer-inl.h"
#include "kernels/math/random-inl.h"

#include "kernels/cpu/sums-inl.h"
#include "kernels/cpu/elementwise-inl.h"
#include "kernels/cpu/matmul-inl.h"
#include "kernels/cpu/layer_norm-inl.h"
#include "kernels/cpu/rms_norm-inl.h"
#include "kernels/cpu/rope-inl.h"
#include "kernels/cpu/small_product-inl.h"
#include "kernels/cpu/attention-inl.h"
#include "kernels/cpu/embedding-inl.h"
#include "kernels/cpu/losses-inl.h"
#include "kernels/cpu/optimizers-inl.h"
#include "kernels/cpu/pooling-inl.h"
#include "kernels/cpu/batch_norm-inl.h"
#include "kernels/cpu/distributions-inl.h"
// clang-format on

void run(const Context& context, const call::Convolution& call) { convolve(context, call); }

void run_any(const Context& context, const call::Any& call) {
  std::visit([&](const auto& arguments) { run(context, arguments); }, call.arguments);
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fsdp::kernels::cpu {

HWY_EXPORT(run_any);     // NOLINT(modernize-avoid-c-arrays)
HWY_EXPORT(scale_span);  // NOLINT(modernize-avoid-c-arrays)

void run_now(const Context& context, const call::Any& call) { HWY_DYNAMIC_DISPATCH(run_any)(context, call); }

void scale_now(const call::Out& y, const call::In& x, int64_t numel, float factor) {
  HWY_DYNAMIC_DISPATCH(scale_span)(y, x, numel, factor);
}

}  // namespace fsdp::kernels::cpu
#endif
