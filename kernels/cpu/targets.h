// The instruction sets that the kernels are compiled for: include this before Highway.
#pragma once

// Each one costs compile time, and the scalable ones (SVE, RVV) cannot be members of a class. SCALAR runs anywhere.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_SCALAR))
// From GCC 14 on, Highway would prefer EMU128 to SCALAR, but there a division by zero gives zero.
#define HWY_BROKEN_EMU128 1
