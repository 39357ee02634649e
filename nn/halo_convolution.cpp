// Rows are numbered from the top of this rank's slice, so those of the neighbour above are negative.
#include "fsdp/nn/halo_convolution.h"

#include <algorithm>
#include <array>

#include "collectives/communicator.h"
#include "kernels/kernels.h"
#include "nn/autograd.h"
#include "nn/group_access.h"
#include "nn/weighted.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "sharding/cleanup.h"

namespace fsdp::nn {
namespace {

using kernels::Write;

struct Rows {
  int64_t first = 0;
  int64_t count = 0;
};

/// Some consecutive rows of each image.
struct Band {
  /// Uninitialised, and not from the allocator: ranks differ in which bands they make, and halos outlive recomputation.
  static Band like(Context& context, const Tensor& images, Rows rows) {
    return {Tensor::empty(context.device(), images.shape().with(1, rows.count), images.dtype()), rows.first};
  }

  Rows rows() const { return {first, images.defined() ? images.shape()[1] : 0}; }

  Tensor images;  // Undefined if there are none.
  int64_t first = 0;
};

void copy_common_rows(Context& context, const Band& to, const Band& from, Write write = Write::kOverwrite) {
  const int64_t first = std::max(to.first, from.first);
  const int64_t count = std::min(to.first + to.rows().count, from.first + from.rows().count) - first;
  if (count <= 0) return;
  kernels::copy_image_rows(context.backend(), {to.images, write}, first - to.first, from.images, first - from.first,
                           count);
}

/// `rows` of `slice`, or of `parts` of the same images, with zeros where those have none.
Band assemble(Context& context, const Tensor& slice, Rows rows, std::initializer_list<Band> parts) {
  Band band = Band::like(context, slice, rows);
  kernels::zero(context.backend(), band.images);
  for (const Band& part : parts) copy_common_rows(context, band, part);
  return band;
}

Band cut(Context& context, const Tensor& slice, Rows rows) {
  Band band = Band::like(context, slice, rows);
  copy_common_rows(context, band, {slice});
  return band;
}

enum Side : uint8_t { kAbove, kBelow };
constexpr std::array kSides{kAbove, kBelow};
template <class T>
using BySide = std::array<T, 2>;

/// The rows at one side of a slice: its own, or the next ones past it.
Rows edge(Side side, int64_t height, int64_t count) { return {side == kAbove ? 0 : height - count, count}; }
Rows beyond(Side side, int64_t height, int64_t count) { return {side == kAbove ? -count : height, count}; }

/// Halos on their way. It owns all that the communicator reads and writes, until compute has waited for that.
class HaloExchange {
 public:
  HaloExchange(Context& context, const Group& group) : context_(context), group_(group) {}
  HaloExchange(const HaloExchange&) = delete;
  HaloExchange& operator=(const HaloExchange&) = delete;
  ~HaloExchange() {
    ignoring_failure([this] { wait(); });
  }

  /// Every rank starts to fetch the `count` rows past that side of its slice. There are none past the images' border.
  Band start(const Tensor& slice, Side side, int64_t count, std::string_view what) {
    if (count == 0) return {};
    const Side opposite = side == kAbove ? kBelow : kAbove;
    const int from = neighbour(side);
    const int to = neighbour(opposite);
    const int64_t height = slice.shape()[1];
    const Band sent = to == Communicator::kNobody ? Band() : cut(context_, slice, edge(opposite, height, count));
    Band halo = from == Communicator::kNobody ? Band() : Band::like(context_, slice, beyond(side, height, count));
    in_flight_.insert(in_flight_.end(), {sent.images, halo.images});
    add_latest(arrivals_, GroupAccess::send_receive(group_, context_, sent.images, to, halo.images, from, what));
    return halo;
  }

  /// Compute may read the halos from here on.
  void wait() {
    for (const Event& arrival : std::exchange(arrivals_, {})) context_.device().compute().wait(arrival);
  }

 private:
  int neighbour(Side side) const {
    const int rank = group_.rank() + (side == kAbove ? -1 : 1);
    return rank >= 0 && rank < group_.size() ? rank : Communicator::kNobody;
  }

  Context& context_;
  const Group& group_;
  std::vector<Tensor> in_flight_;
  std::vector<Event> arrivals_;
};

/// One call. Each pass convolves the slice as if zeros lay all around it, which needs no neighbour and is right
/// everywhere but at the seams, and then mends those.
class SplitConvolution {
 public:
  SplitConvolution(Group group, const ConvolutionOptions& options, std::string layer)
      : group_(std::move(group)),
        options_(options),
        layer_(std::move(layer)),
        stride_(options.stride.height),
        reach_(options.padding.height) {}

  void forward(Context& context, const Tensor& y, const Tensor& x, const Tensor& weight) {
    HaloExchange exchange(context, group_);
    for (const Side side : kSides) {
      const Rows rows = beyond(side, x.shape()[1], halo_height(side));
      const auto fetch = [&] { return exchange.start(x, side, rows.count, "halo of " + layer_).images; };
      halos_[side] = {context.allocator().keep(fetch), rows.first};
    }
    kernels::convolution(context.backend(), y, x, weight, options_);
    exchange.wait();

    // Made again whole, not added to, so that they are rounded once like the rest.
    for (const Side side : kSides) {
      if (!halos_[side].images.defined()) continue;
      const Band seam = Band::like(context, y, edge(side, y.shape()[1], seam_height(side)));
      const Band inputs = assemble(context, x, read_by(seam.rows()), {halos_[kAbove], {x}, halos_[kBelow]});
      kernels::convolution(context.backend(), seam.images, inputs.images, weight, seam_options());
      copy_common_rows(context, {y}, seam);
    }
  }

  /// The inputs are x and the weight.
  void backward(const Gradients& d, const Tensor& x, const Tensor& stored_weight) const {
    if (!d.wanted(0)) return add_weight_gradient(d, x);
    const Tensor& dy = d.of_output;
    const std::string what = "backward of " + layer_;
    HaloExchange exchange(d.context, group_);
    // The rows that read this slice from above are that neighbour's seam below, and the other way round.
    const BySide<Band> seams{exchange.start(dy, kAbove, seam_height(kBelow), what),
                             exchange.start(dy, kBelow, seam_height(kAbove), what)};
    const Tensor weight = passing_cast(d.context, stored_weight, dy.dtype());
    kernels::convolution_backward_input(d.backend, d.of(0), dy, weight, options_);
    if (d.wanted(1)) add_weight_gradient(d, x);
    exchange.wait();

    for (const Band& seam : seams) {
      if (!seam.images.defined()) continue;
      const Tensor dx = d.of(0).tensor;
      const Band inputs = Band::like(d.context, dx, read_by(seam.rows()));
      kernels::convolution_backward_input(d.backend, inputs.images, seam.images, weight, seam_options());
      copy_common_rows(d.context, {dx}, inputs, Write::kAdd);
    }
  }

 private:
  void add_weight_gradient(const Gradients& d, const Tensor& x) const {
    const Tensor& dy = d.of_output;
    kernels::convolution_backward_weight(d.backend, d.of(1), dy, x, options_);
    for (const Side side : kSides) {
      if (!halos_[side].images.defined()) continue;
      const Band seam = cut(d.context, dy, edge(side, dy.shape()[1], seam_height(side)));
      const Band inputs = assemble(d.context, x, read_by(seam.rows()), {halos_[side]});
      kernels::convolution_backward_weight(d.backend, d.of(1), seam.images, inputs.images, seam_options());
    }
  }

  /// The first window is centred on the slice's first row, but the last one stride - 1 rows above its last.
  int64_t halo_height(Side side) const { return side == kAbove ? reach_ : std::max<int64_t>(reach_ - stride_ + 1, 0); }
  /// How many rows of the result read the halo.
  int64_t seam_height(Side side) const { return ceil_div(halo_height(side), stride_); }

  Rows read_by(Rows results) const {
    return {results.first * stride_ - reach_, (results.count - 1) * stride_ + 2 * reach_ + 1};
  }

  /// A seam is given all the rows that it reads.
  ConvolutionOptions seam_options() const {
    ConvolutionOptions options = options_;
    options.padding.height = 0;
    return options;
  }

  Group group_;
  ConvolutionOptions options_;
  std::string layer_;
  int64_t stride_;
  int64_t reach_;  // From a window's centre to its edge.
  BySide<Band> halos_;
};

}  // namespace

HaloConv2d::HaloConv2d(int64_t inputs, int64_t outputs, int64_t size, Group group, const HaloConv2dOptions& options)
    : group_(std::move(group)),
      options_{options.stride, size / 2 * options.dilation, options.dilation, options.groups} {
  require(size % 2 == 1 && options.stride >= 1 && options.dilation >= 1,
          "a split convolution needs a window of odd size and a positive stride and dilation, not {}, {} and {}", size,
          options.stride, options.dilation);
  const Parameter whole = Conv2d(inputs, outputs, size, {.groups = options.groups}).weight;
  weight = add_parameter("weight", whole.shape(), whole.init());
}

Variable HaloConv2d::forward(const Variable& x) const {
  const bool pointwise = options_.stride.height == 1 && options_.padding.height == 0;
  if (group_.size() == 1 || pointwise) return conv2d(x, weight, {}, options_);
  Context& context = x.context();
  if (!context.allocator().replaying()) check_slice(x);
  const Weighted in = Weighted::cast("conv2d", x, weight, {});
  const Tensor& input = value_of(in.x);
  Tensor y = context.empty(kernels::convolved_shape(x.shape(), in.weight.shape(), options_), input.dtype());
  SplitConvolution call(group_, options_, name());
  call.forward(context, y, input, passing_cast(context, value_of(in.weight), input.dtype()));

  // The input is needed only for the weight's gradient.
  return record(std::move(y), {in.x, in.weight},
                [call = std::move(call), saved = in.weight.requires_grad() ? input : Tensor(),
                 w = value_of(in.weight)](const Gradients& d) { call.backward(d, saved, w); });
}

void HaloConv2d::check_slice(const Variable& x) const {
  // Once the shapes agree, so do the checks that follow.
  GroupAccess::require_agreement(group_,
                                 fmt::format("the slices for '{}', which must be equal parts of the height", name()),
                                 to_string(x.shape()));
  require(x.shape().dims() == 4, "'{}' needs images of [batch, height, width, channels], not {}", name(), x.shape());
  const int64_t height = x.shape()[1];
  const int64_t stride = options_.stride.height;
  const int ranks = group_.size();
  require(height % stride == 0,
          "'{}' cannot split a height of {} over {} ranks: its stride of {} does not divide slices of {} rows. Pad or "
          "resize the images, so that the height here is a multiple of {}",
          name(), height * ranks, ranks, stride, height, stride * ranks);
  require(height >= options_.padding.height,
          "'{}' cannot split a height of {} over {} ranks: slices of {} row(s) are thinner than its halo of {}. Use "
          "taller images or a smaller group",
          name(), height * ranks, ranks, height, options_.padding.height);
}

}  // namespace fsdp::nn
