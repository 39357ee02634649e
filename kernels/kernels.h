// The front ends that most callers need. kernels/operation.h has the rules that they follow.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/batch_norm/batch_norm.h"
#include "kernels/convolution/convolution.h"
#include "kernels/distributions/distributions.h"
#include "kernels/elementwise/elementwise.h"
#include "kernels/embedding/embedding.h"
#include "kernels/glu/glu.h"
#include "kernels/layer_norm/layer_norm.h"
#include "kernels/losses/losses.h"
#include "kernels/matmul/matmul.h"
#include "kernels/optimizers/optimizers.h"
#include "kernels/pooling/pooling.h"
#include "kernels/rms_norm/rms_norm.h"
#include "kernels/rope/rope.h"
#include "kernels/sum_rows/sum_rows.h"
#include "kernels/sums/sums.h"
