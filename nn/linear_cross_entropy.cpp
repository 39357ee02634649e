// A language model's head and its loss, a chunk of tokens at a time. Whole logits would be its largest activation by
// far.
#include "fsdp/nn/functional.h"
#include "nn/autograd.h"
#include "nn/weighted.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

/// Chunks are a multiple of this many rows, so that each starts at an aligned address.
constexpr int64_t kChunkRowUnit = 8;

Tensor as_rows(const Tensor& x) { return x.reshape({x.shape().rows(), x.shape().columns()}); }

std::string explain_early_read(int64_t /*offset_bytes*/) {
  return "a loss of LossTiming::kInBackward was used before its backward pass. Ask for LossTiming::kInForward";
}

/// Its memory is not the activation allocator's, since a recomputation has nothing here to refill.
class ChunkedHead {
 public:
  ChunkedHead(const Weighted& in, const Targets& targets, const HeadOptions& options)
      : context_(in.x.context()),
        x_(as_rows(value_of(in.x))),
        weight_(value_of(in.weight)),
        bias_(value_of(in.bias)),
        penalty_(value_of(options.penalty)),
        out_in_(options.layout == WeightLayout::kOutIn),
        classes_(weight_.shape()[out_in_ ? 0 : 1]),
        rows_(value_of(targets.rows)),
        ids_(value_of(targets.ids).flatten()) {
    if (rows_.defined()) {
      const Tensor all = std::exchange(ids_, empty(rows_.shape(), DType::kInt32));
      kernels::gather_elements(context_.backend(), ids_, all, rows_, 0);
    }
    losses_ = empty(ids_.shape(), DType::kFloat32);
    log_sum_exp_ = empty(ids_.shape(), DType::kFloat32);
    const int64_t row_bytes = std::max<int64_t>(classes_, 1) * size_of(x_.dtype());
    chunk_rows_ = std::max<int64_t>(options.chunk_bytes / row_bytes / kChunkRowUnit, 1) * kChunkRowUnit;
  }

  /// Writes the sum of the losses. Logits that are one chunk are kept for backward.
  void forward(const Tensor& total) {
    const Pass pass = begin();
    for_each_chunk([&](Chunk chunk) { score(pass, chunk, inputs_of(chunk)); });
    add_up(total);
    if (ids_.numel() <= chunk_rows_) kept_logits_ = pass.logits;
  }

  /// The inputs are x, the weight, the bias and the penalty. `total` gets the sum of the losses, if forward has not
  /// run.
  void backward(const Gradients& d, const Tensor& total) const {
    const Pass pass = begin();
    const kernels::Output dx = d.of(0);
    for_each_chunk([&](Chunk chunk) {
      const Tensor x = inputs_of(chunk);
      if (!kept_logits_.defined()) score(pass, chunk, x);
      const Tensor dlogits = pass.logits.slice(0, chunk.rows);
      kernels::cross_entropy_backward(d.backend, dlogits, d.of_output, dlogits, chunk.of(log_sum_exp_), chunk.of(ids_));
      if (d.wanted(0)) propagate(dx, dlogits, pass.weight, chunk);
      if (d.wanted(1))
        kernels::matmul(d.backend, d.of(1), out_in_ ? dlogits : x, out_in_ ? x : dlogits, {.transpose_a = true});
      if (d.wanted(2)) kernels::sum_rows(d.backend, d.of(2), dlogits);
    });
    if (d.wanted(3)) kernels::copy(d.backend, d.of(3), d.of_output);
    if (total.storage().bound()) return;
    total.storage().bind(
        context_.device().pool(Use::kActivations).allocate(total.bytes(), context_.device().compute()));
    add_up(total);
  }

 private:
  /// A range of the targets that count.
  struct Chunk {
    Tensor of(const Tensor& all) const { return all.slice(first, rows); }

    int64_t first, rows;
  };

  /// What the chunks of one pass share: the operands in the dtype of the product, and room for logits.
  struct Pass {
    Tensor weight, bias, logits;
  };

  Tensor empty(const Shape& shape, DType dtype) const { return Tensor::empty(context_.device(), shape, dtype); }

  Pass begin() const {
    const DType dtype = x_.dtype();
    return {passing_cast(context_, weight_, dtype), passing_cast(context_, bias_, dtype),
            kept_logits_.defined() ? kept_logits_ : empty({std::min(chunk_rows_, ids_.numel()), classes_}, dtype)};
  }

  /// Without targets there is still one chunk, which gives the gradients their zeros.
  template <class Body>
  void for_each_chunk(const Body& body) const {
    for (int64_t first = 0; first == 0 || first < ids_.numel(); first += chunk_rows_) {
      body(Chunk{first, std::min(chunk_rows_, ids_.numel() - first)});
    }
  }

  void add_up(const Tensor& total) const {
    kernels::total(context_.backend(), total, losses_);
    if (penalty_.defined()) kernels::copy(context_.backend(), {total, kernels::Write::kAdd}, penalty_);
  }

  Tensor inputs_of(Chunk chunk) const {
    if (!rows_.defined()) return chunk.of(x_);
    Tensor chosen = empty({chunk.rows, x_.shape().columns()}, x_.dtype());
    kernels::embedding(context_.backend(), chosen, x_, chunk.of(rows_));
    return chosen;
  }

  void score(const Pass& pass, Chunk chunk, const Tensor& x) const {
    const Tensor logits = pass.logits.slice(0, chunk.rows);
    kernels::matmul(context_.backend(), logits, x, pass.weight, {.transpose_b = out_in_, .bias = pass.bias});
    kernels::cross_entropy(context_.backend(), chunk.of(losses_), chunk.of(log_sum_exp_), logits, chunk.of(ids_));
  }

  /// Writes a chunk's part of the gradient of x. The first chunk also zeroes the rows that no chunk has.
  void propagate(const kernels::Output& dx, const Tensor& dlogits, const Tensor& weight, Chunk chunk) const {
    Backend& backend = context_.backend();
    const kernels::MatmulOptions layout{.transpose_b = !out_in_};
    if (!rows_.defined())
      return kernels::matmul(backend, {chunk.of(as_rows(dx.tensor)), dx.write}, dlogits, weight, layout);
    const Tensor chosen = empty({chunk.rows, x_.shape().columns()}, x_.dtype());
    kernels::matmul(backend, chosen, dlogits, weight, layout);
    const kernels::Write write = chunk.first == 0 ? dx.write : kernels::Write::kAdd;
    kernels::embedding_backward(backend, {as_rows(dx.tensor), write}, chosen, chunk.of(rows_));
  }

  Context& context_;
  Tensor x_, weight_, bias_, penalty_;
  bool out_in_;
  int64_t classes_;
  Tensor rows_;                        // It is undefined if every row of x counts.
  Tensor ids_, losses_, log_sum_exp_;  // These have an element for each row that counts.
  int64_t chunk_rows_;
  Tensor kept_logits_;
};

void check_head(const Variable& x, const Variable& weight, const Targets& targets, bool out_in) {
  require(weight.shape().dims() == 2 && x.shape().dims() >= 1 && x.shape()[-1] == weight.shape()[out_in ? 1 : 0],
          "linear_cross_entropy_sum cannot apply a weight of shape {} to an input of shape {}", weight.shape(),
          x.shape());
  require(
      targets.ids.defined() && targets.ids.dtype() == DType::kInt32 && targets.ids.shape().numel() == x.shape().rows(),
      "linear_cross_entropy_sum needs an int32 target for each row of its input of shape {}, not {} of {}", x.shape(),
      targets.ids.shape(), targets.ids.dtype());
  require(!targets.rows.defined() || (targets.rows.dtype() == DType::kInt32 && targets.rows.shape().dims() == 1),
          "linear_cross_entropy_sum needs its targets' rows as an int32 vector, not {} of {}", targets.rows.shape(),
          targets.rows.dtype());
}

}  // namespace

Variable linear_cross_entropy_sum(const Variable& x, const Variable& weight, const Variable& bias,
                                  const Targets& targets, const HeadOptions& options) {
  check_head(x, weight, targets, options.layout == WeightLayout::kOutIn);
  const Variable& penalty = options.penalty;
  require(!penalty.defined() || (penalty.shape() == Shape() && penalty.dtype() == DType::kFloat32),
          "linear_cross_entropy_sum needs its penalty as an fp32 scalar. Sum it, and cast it");
  const Weighted in = Weighted::cast("linear_cross_entropy_sum", x, weight, bias);
  Context& context = x.context();
  ChunkedHead head(in, targets, options);
  const bool differentiated = context.grad_enabled() && (x.requires_grad() || weight.requires_grad() ||
                                                         bias.requires_grad() || penalty.requires_grad());
  Tensor total;
  if (options.timing == LossTiming::kInBackward && differentiated) {
    const auto unbound =
        std::make_shared<Storage>(context.device().space(), size_of(DType::kFloat32), explain_early_read);
    total = {unbound, {}, DType::kFloat32};
  } else {
    total = context.empty({}, DType::kFloat32);
    head.forward(total);
  }
  return record(total, {in.x, in.weight, in.bias, options.penalty, targets.ids, targets.rows},
                [head = std::move(head), total](const Gradients& d) { head.backward(d, total); });
}

}  // namespace fsdp::nn
