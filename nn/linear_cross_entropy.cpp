// A language model's head and its loss, a chunk of tokens at a time. Whole logits would be its largest activation by
// far.
#include <algorithm>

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
  /// The operation has its inputs in this order.
  enum Input : uint8_t { kX, kWeight, kBias, kThinX, kThinWeight, kPenalty };

  ChunkedHead(const Weighted& in, const Weighted& thin, const Targets& targets, const HeadOptions& options)
      : context_(in.x.context()),
        products_{{as_rows(value_of(in.x)), value_of(in.weight), options.layout == WeightLayout::kOutIn, kX}},
        bias_(value_of(in.bias)),
        penalty_(value_of(options.penalty)),
        dtype_(in.x.dtype()),
        classes_(in.weight.shape()[products_.front().out_in ? 0 : 1]),
        rows_(value_of(targets.rows)),
        ids_(value_of(targets.ids).flatten()) {
    if (thin.x.defined())
      products_.push_back({as_rows(value_of(thin.x)), value_of(thin.weight), true, kThinX, options.low_rank.scale});
    if (rows_.defined()) {
      const Tensor all = std::exchange(ids_, empty(rows_.shape(), DType::kInt32));
      kernels::gather_elements(context_.backend(), ids_, all, rows_, 0);
    }
    losses_ = empty(ids_.shape(), DType::kFloat32);
    log_sum_exp_ = empty(ids_.shape(), DType::kFloat32);
    const int64_t row_bytes = std::max<int64_t>(classes_, 1) * size_of(dtype_);
    const int64_t usual_bytes = int64_t{context_.device().space() == Space::kHost ? 256 : 448} << 20;
    chunk_rows_ =
        std::max<int64_t>(options.chunk_bytes.value_or(usual_bytes) / row_bytes / kChunkRowUnit, 1) * kChunkRowUnit;
  }

  const Tensor& losses() const { return losses_; }

  /// Computes losses(). Logits that are one chunk are kept for backward.
  void forward() {
    const Pass pass = begin();
    for_each_chunk([&](Chunk chunk) {
      kernels::cross_entropy(context_.backend(), chunk.of(losses_), chunk.of(log_sum_exp_),
                             project(pass, chunk, inputs_of(chunk)), chunk.of(ids_));
    });
    if (ids_.numel() <= chunk_rows_) kept_logits_ = pass.logits;
  }

  /// The operation's result is the sum of the losses or else all of them. Afterwards losses() has been computed too.
  void backward(const Gradients& d) const {
    const Pass pass = begin();
    std::vector<kernels::Output> dx;
    dx.reserve(products_.size());
    for (const Product& product : products_) dx.push_back(d.of(product.input));
    for_each_chunk([&](Chunk chunk) {
      const std::vector<Tensor> inputs = inputs_of(chunk);
      const Tensor dlogits = kept_logits_.defined() ? kept_logits_ : project(pass, chunk, inputs);
      const Tensor dloss = d.of_output.shape().dims() == 0 ? d.of_output : chunk.of(d.of_output);
      const Tensor log_sum_exp = chunk.of(log_sum_exp_), ids = chunk.of(ids_);
      if (kept_logits_.defined()) {
        kernels::cross_entropy_backward(d.backend, dlogits, dloss, dlogits, log_sum_exp, ids);
      } else {
        kernels::cross_entropy_and_gradient(d.backend, chunk.of(losses_), log_sum_exp, dlogits, ids, dloss);
      }
      for (size_t i = 0; i < products_.size(); ++i) {
        const auto& [x, weight, out_in, input, scale] = products_[i];
        if (d.wanted(input))
          propagate(dx[i], dlogits, pass.weights[i], {.transpose_b = !out_in, .factor = scale}, chunk);
        if (!d.wanted(input + 1)) continue;
        kernels::matmul(d.backend, d.of(input + 1), out_in ? dlogits : inputs[i], out_in ? inputs[i] : dlogits,
                        {.transpose_a = true, .factor = scale});
      }
      if (d.wanted(kBias)) kernels::sum_rows(d.backend, d.of(kBias), dlogits);
    });
    if (d.wanted(kPenalty)) kernels::copy(d.backend, d.of(kPenalty), d.of_output);
  }

  void add_up(const Tensor& total) const {
    kernels::total(context_.backend(), total, losses_);
    if (penalty_.defined()) kernels::copy(context_.backend(), {total, kernels::Write::kAdd}, penalty_);
  }

 private:
  /// The logits are the sum of these: the head's own, and perhaps an adapter's.
  struct Product {
    Tensor x, weight;
    bool out_in;
    int input;  // The weight is the input after it.
    float scale = 1;
  };

  /// A range of the targets that count.
  struct Chunk {
    Tensor of(const Tensor& all) const { return all.slice(first, rows); }

    int64_t first, rows;
  };

  /// What the chunks of one pass share: the operands in the dtype of the product, and room for logits.
  struct Pass {
    std::vector<Tensor> weights;
    Tensor bias, logits;
  };

  Tensor empty(const Shape& shape, DType dtype) const { return Tensor::empty(context_.device(), shape, dtype); }

  Pass begin() const {
    Pass pass;
    for (const Product& product : products_) pass.weights.push_back(passing_cast(context_, product.weight, dtype_));
    pass.bias = passing_cast(context_, bias_, dtype_);
    pass.logits =
        kept_logits_.defined() ? kept_logits_ : empty({std::min(chunk_rows_, ids_.numel()), classes_}, dtype_);
    return pass;
  }

  /// Without targets there is still one chunk, which gives the gradients their zeros.
  template <class Body>
  void for_each_chunk(const Body& body) const {
    for (int64_t first = 0; first == 0 || first < ids_.numel(); first += chunk_rows_) {
      body(Chunk{first, std::min(chunk_rows_, ids_.numel() - first)});
    }
  }

  std::vector<Tensor> inputs_of(Chunk chunk) const {
    std::vector<Tensor> inputs;
    for (const Product& product : products_) {
      inputs.push_back(rows_.defined() ? empty({chunk.rows, product.x.shape().columns()}, dtype_)
                                       : chunk.of(product.x));
      if (rows_.defined()) kernels::embedding(context_.backend(), inputs.back(), product.x, chunk.of(rows_));
    }
    return inputs;
  }

  /// Computes and returns a chunk's logits.
  Tensor project(const Pass& pass, Chunk chunk, const std::vector<Tensor>& inputs) const {
    Tensor logits = pass.logits.slice(0, chunk.rows);
    for (size_t i = 0; i < products_.size(); ++i) {
      kernels::matmul(
          context_.backend(), {logits, i == 0 ? kernels::Write::kOverwrite : kernels::Write::kAdd}, inputs[i],
          pass.weights[i],
          {.transpose_b = products_[i].out_in, .bias = i == 0 ? pass.bias : Tensor(), .factor = products_[i].scale});
    }
    return logits;
  }

  /// Writes a chunk's part of the gradient of x. The first chunk also zeroes the rows that no chunk has.
  void propagate(const kernels::Output& dx, const Tensor& dlogits, const Tensor& weight,
                 const kernels::MatmulOptions& layout, Chunk chunk) const {
    Backend& backend = context_.backend();
    if (!rows_.defined())
      return kernels::matmul(backend, {chunk.of(as_rows(dx.tensor)), dx.write}, dlogits, weight, layout);
    const Tensor chosen = empty({chunk.rows, dx.tensor.shape().columns()}, dtype_);
    kernels::matmul(backend, chosen, dlogits, weight, layout);
    const kernels::Write write = chunk.first == 0 ? dx.write : kernels::Write::kAdd;
    kernels::embedding_backward(backend, {as_rows(dx.tensor), write}, chosen, chunk.of(rows_));
  }

  Context& context_;
  std::vector<Product> products_;
  Tensor bias_, penalty_;
  DType dtype_;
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
  const Weighted thin = in.cast_beside(options.low_rank);
  const std::vector inputs{in.x, in.weight, in.bias, thin.x, thin.weight, penalty, targets.ids, targets.rows};
  Context& context = x.context();
  ChunkedHead head(in, thin, targets, options);
  const bool differentiated = context.grad_enabled() && std::ranges::any_of(inputs, &Variable::requires_grad);
  Tensor total;
  if (options.timing == LossTiming::kInBackward && differentiated) {
    const auto unbound =
        std::make_shared<Storage>(context.device().space(), size_of(DType::kFloat32), explain_early_read);
    total = {unbound, {}, DType::kFloat32};
  } else {
    total = context.empty({}, DType::kFloat32);
    head.forward();
    head.add_up(total);
  }
  return record(total, list_inputs(inputs), [head = std::move(head), total](const Gradients& d) {
    head.backward(d);
    if (total.storage().bound()) return;
    Device& device = d.context.device();
    total.storage().bind(device.pool(Use::kActivations).allocate(total.bytes(), device.compute()));
    head.add_up(total);
  });
}

Variable linear_cross_entropy(const Variable& x, const Variable& weight, const Variable& bias, const Targets& targets,
                              const HeadOptions& options) {
  check_head(x, weight, targets, options.layout == WeightLayout::kOutIn);
  require(!options.penalty.defined() && options.timing == LossTiming::kInForward,
          "linear_cross_entropy takes no penalty and no other timing. Use linear_cross_entropy_sum");
  const Weighted in = Weighted::cast("linear_cross_entropy", x, weight, bias);
  const Weighted thin = in.cast_beside(options.low_rank);
  ChunkedHead head(in, thin, targets, options);
  head.forward();
  const Tensor losses = x.context().empty(head.losses().shape(), DType::kFloat32);
  kernels::copy(x.context().backend(), losses, head.losses());
  return record(losses, {in.x, in.weight, in.bias, thin.x, thin.weight, options.penalty, targets.ids, targets.rows},
                [head = std::move(head)](const Gradients& d) { head.backward(d); });
}

}  // namespace fsdp::nn
