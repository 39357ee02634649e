// Brings a convolution into the form that cuDNN wants: a channels-last weight, aligned tensors, and 32-bit sizes.
#include <algorithm>
#include <limits>

#include "kernels/convolution/cuda_convolver.h"
#include "kernels/convolution/cuda_transpose.h"
#include "kernels/cuda/workspace.h"
#include "kernels/elementwise/calls.h"
#include "runtime/check.h"

// A batch with more elements than this goes in pieces. The emulated GPU has a limit that tests can reach.
#ifndef FSDP_CONVOLUTION_PIECE_NUMEL
#define FSDP_CONVOLUTION_PIECE_NUMEL (1 << 30)
#endif

namespace fsdp::kernels::cuda {
namespace {

using Pass = call::Convolution::Pass;

enum class Channels : uint8_t { kFirst, kLast };

/// Copies a weight, or its gradient, into the other layout.
void move_channels(const Queue& queue, Channels place, const call::Out& to, const call::In& from,
                   const call::ConvolutionShape& shape) {
  Transposition c{to, from, static_cast<uint32_t>(shape.weight_numel()),
                  static_cast<uint32_t>(shape.in_channels / shape.groups),
                  static_cast<uint32_t>(shape.down.taps * shape.across.taps)};
  if (place == Channels::kFirst) std::swap(c.rows, c.columns);
  run(queue, c);
}

/// Points `input` at an aligned copy, if it needs one, and returns that.
Block align(const Queue& queue, call::In& input, int64_t numel) {
  if (aligned(input.data)) return {};
  Block copy = queue.scratch(numel * size_of(input.dtype));
  queue.run(call::Scale{{copy.data(), input.dtype}, input, numel, 1});
  input.data = copy.data();
  return copy;
}

/// Points `weight` at an aligned, channels-last copy, if it needs one, and returns that. With a single tap or a single
/// input, the two layouts are the same.
Block arrange_weight(const Queue& queue, call::In& weight, const call::ConvolutionShape& shape) {
  if (shape.down.taps * shape.across.taps == 1 || shape.in_channels == shape.groups) {
    return align(queue, weight, shape.weight_numel());
  }
  Block copy = queue.scratch(shape.weight_numel() * size_of(weight.dtype));
  move_channels(queue, Channels::kLast, {copy.data(), weight.dtype}, weight, shape);
  weight.data = copy.data();
  return copy;
}

void compute_images(const Queue& queue, call::Convolution c) {
  const call::Out result = c.result;
  if (aligned(result.data)) return queue.convolver.convolve(queue, c);
  const int64_t numel = c.pass == Pass::kForward ? c.shape.y_numel() : c.shape.x_numel();
  const Block staged = queue.scratch(numel * size_of(result.dtype));
  c.result.data = staged.data();
  if (result.add) queue.run(call::Scale{{staged.data(), result.dtype}, {result.data, result.dtype}, numel, 1});
  queue.convolver.convolve(queue, c);
  queue.run(call::Scale{{result.data, result.dtype}, {staged.data(), result.dtype}, numel, 1});
}

/// cuDNN gives the weight's gradient in the images' dtype only.
void compute_weight_gradient(const Queue& queue, call::Convolution c) {
  const call::Out result = c.result;
  const Block staged = queue.scratch(c.shape.weight_numel() * size_of(c.x.dtype));
  c.result = {staged.data(), c.x.dtype};
  queue.convolver.convolve(queue, c);
  move_channels(queue, Channels::kFirst, result, {staged.data(), c.x.dtype}, c.shape);
}

/// Returns the part of a convolution for some of its images.
call::Convolution piece_of(call::Convolution c, int64_t first, int64_t count) {
  const auto skip = []<class Operand>(Operand& images, int64_t numel) {
    using Byte = std::conditional_t<std::is_same_v<Operand, call::In>, const std::byte, std::byte>;
    if (images.data != nullptr) images.data = static_cast<Byte*>(images.data) + numel * size_of(images.dtype);
  };
  c.shape.batch = first;
  skip(c.x, c.shape.x_numel());
  skip(c.y, c.shape.y_numel());
  if (c.pass == Pass::kBackwardWeight) {
    c.result.add |= first > 0;
  } else {
    skip(c.result, c.pass == Pass::kForward ? c.shape.y_numel() : c.shape.x_numel());
  }
  c.shape.batch = count;
  return c;
}

}  // namespace

void run(const Queue& queue, const call::Convolution& c) {
  const int64_t batch = c.shape.batch;
  const int64_t image_numel = std::max(c.shape.x_numel(), c.shape.y_numel()) / batch;
  const int64_t largest = std::max(image_numel, c.shape.weight_numel());
  require(largest <= std::numeric_limits<int32_t>::max(),
          "convolution: one image or weight has {} elements, and cuDNN takes fewer than 2^31. Use smaller images, or "
          "split their height over ranks",
          largest);
  int64_t piece_batch = std::max<int64_t>(FSDP_CONVOLUTION_PIECE_NUMEL / image_numel, 1);
  // Each piece then starts as aligned as the first.
  if (piece_batch < batch && piece_batch > kAccessBytes) piece_batch -= piece_batch % kAccessBytes;

  call::Convolution whole = c;
  const Block weight = c.pass == Pass::kBackwardWeight ? Block() : arrange_weight(queue, whole.weight, c.shape);
  for (int64_t first = 0; first < batch; first += piece_batch) {
    call::Convolution piece = piece_of(whole, first, std::min(piece_batch, batch - first));
    const Block x = align(queue, piece.x, piece.shape.x_numel());
    const Block y = align(queue, piece.y, piece.shape.y_numel());
    c.pass == Pass::kBackwardWeight ? compute_weight_gradient(queue, piece) : compute_images(queue, piece);
  }
}

void load_convolution(KernelTable& table) {
  add_kernels(table, call::ConvolutionCalls());
  preload_transpose();
}

}  // namespace fsdp::kernels::cuda
