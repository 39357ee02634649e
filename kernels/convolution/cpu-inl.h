// Convolution has no vector code of its own.
#include "kernels/convolution/calls.h"
#include "kernels/convolution/cpu.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

inline void run(const Context& context, const call::Convolution& call) { convolve(context, call); }

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
