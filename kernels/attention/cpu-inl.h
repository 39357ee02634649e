// Causal attention. A thread takes one head at a time, and a block of queries at a time against the keys up to the
// diagonal: the masked half is skipped, and only one block's scores exist at once.
#include "kernels/attention/calls.h"
#include "kernels/attention/workspace.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

#include "kernels/attention/cpu_small_matmul-inl.h"

/// The parts of qkv, in their order.
enum class Role : uint8_t { kQuery, kKey, kValue };

/// Where a query head's part lies in qkv or dqkv. `head` counts through the batch.
template <class Operand>
Strided<Operand> in_packed(Operand qkv, const call::AttentionShape& shape, int64_t head, Role role) {
  const int64_t query = head % shape.heads;
  const int64_t key = shape.heads + query / shape.group_size;
  const int64_t place = role == Role::kQuery ? query : role == Role::kKey ? key : key + shape.groups();
  const int64_t width = shape.packed_width();
  return {qkv + (head / shape.heads * shape.length * width + place * shape.head_size), width};
}

/// One query head of one sequence, and the scratch memory of the thread that works on it.
class Head {
 public:
  Head(Device& device, const call::AttentionShape& shape, int64_t head, float* scratch)
      : index(head),
        length(shape.length),
        size(shape.head_size),
        first_row(index * length),
        score_stride(scores_stride(shape)),
        scale(1 / std::sqrt(static_cast<float>(size))),
        shape_(shape),
        alone_{device, 1},
        width_(shape.heads * size),
        token_(index / shape.heads * length),
        column_(index % shape.heads * size),
        scratch_(scratch) {}

  static int64_t matrix_floats(const call::AttentionShape& shape) {
    return round_up(shape.length * shape.head_size, kLanes);
  }
  static int64_t score_floats(const call::AttentionShape& shape) { return kAttentionBlock * scores_stride(shape); }

  /// Scratch for a matrix of `length` by `size`, or for a block of scores.
  float* take_matrix() { return std::exchange(scratch_, scratch_ + matrix_floats(shape_)); }
  float* take_scores() { return std::exchange(scratch_, scratch_ + score_floats(shape_)); }

  /// This head's columns of y or dy, or of one part of qkv or dqkv.
  template <class Operand>
  Strided<Operand> in_output(Operand y) const {
    return {y + (token_ * width_ + column_), width_};
  }
  template <class Operand>
  Strided<Operand> part_of(Operand qkv, Role role) const {
    return in_packed(qkv, shape_, index, role);
  }

  /// A dense fp32 copy, in scratch.
  const float* gather(Strided<In> from, float factor = 1) {
    float* to = take_matrix();
    copy_rows(alone_, {{to}, size}, from, length, size, factor);
    return to;
  }
  void scatter(Strided<Out> to, const float* from, float factor = 1) const {
    copy_rows(alone_, to, {{from}, size}, length, size, factor);
  }

  /// A copy in scratch, in which each block of rows is transposed by itself.
  const float* transpose_blocks(const float* from) {
    float* to = take_matrix();
    for (int64_t first = 0; first < length; first += kAttentionBlock) {
      const int64_t rows = block_from(first, length);
      const int64_t block = first * size;
      for (int64_t column = 0; column < size; ++column) {
        for (int64_t row = 0; row < rows; ++row) to[block + column * rows + row] = from[block + row * size + column];
      }
    }
    return to;
  }

  /// scores = a * b^T, for `rows` rows of a and `keys` rows of b, which comes from transpose_blocks.
  void compare(float* scores, const float* a, const float* b, int64_t rows, int64_t keys) const {
    for (int64_t first = 0; first < keys; first += kAttentionBlock) {
      const int64_t block = block_from(first, keys);
      multiply_small({scores + first, score_stride, a, size, 1, b + first * size, block, rows, block, size});
    }
  }
  /// A row for each query: y = scores * x.
  void mix_keys(float* y, const float* scores, const float* x, int64_t rows, int64_t keys) const {
    for (int64_t first = 0; first < keys; first += kAttentionBlock) {
      const int64_t block = block_from(first, keys);
      multiply_small({y, size, scores + first, score_stride, 1, x + first * size, size, rows, size, block, first > 0});
    }
  }
  /// A row for each key: y += scores^T * x, except that the last block, which sees every key, overwrites.
  void mix_queries(float* y, const float* scores, const float* x, int64_t rows, int64_t keys) const {
    multiply_small({y, size, scores, 1, score_stride, x, size, keys, size, rows, keys < length});
  }

  const int64_t index;  // Counts through the batch.
  const int64_t length;
  const int64_t size;
  const int64_t first_row;  // In log_sum_exp and the dropout mask.
  const int64_t score_stride;
  const float scale;

 private:
  static int64_t block_from(int64_t first, int64_t end) { return std::min(end - first, kAttentionBlock); }

  call::AttentionShape shape_;
  Context alone_;  // The heads are what the threads share.
  int64_t width_;
  int64_t token_;
  int64_t column_;
  float* scratch_;
};

/// Calls `body(head)` for every head, with scratch of its own.
template <class Body>
void for_heads(const Context& context, const call::AttentionShape& shape, HeadScratch each, const Body& body) {
  const int64_t heads = shape.batch * shape.heads;
  const int64_t cost = head_cost(shape);
  const int64_t floats = each.matrices * Head::matrix_floats(shape) + each.scores * Head::score_floats(shape);
  const Scratch<float> scratch(context.device, context.workers(heads, cost) * floats);
  context.parallel(heads, cost, [&](Share share) {
    for (int64_t index = share.begin; index < share.end; ++index) {
      Head head(context.device, shape, index, scratch.data() + share.worker * floats);
      body(head);
    }
  });
}

/// Rounds the scores that `query` may see up to whole vectors, with minus infinity, and returns how many that makes.
HWY_INLINE int64_t hide_future(float* scores, int64_t query) {
  const Whole last{query / kLanes * kLanes};
  store(scores, last, pad(Part{last.index, query + 1 - last.index}, load(scores, last), -kInfinity));
  return last.index + kLanes;
}

HWY_INLINE void clear_scores(float* scores, int64_t begin, int64_t end) {
  for (Whole at{begin}; at.index < end; at.index += kLanes) store(scores, at, 0.0f);
}

/// Turns one query's scores into probabilities, dropped out, and returns their log-sum-exp.
HWY_INLINE float softmax_row(float* scores, int64_t query, int64_t keys, const DropoutMask& mask, int64_t mask_row) {
  const int64_t end = hide_future(scores, query);
  Floats highest = -kInfinity;
  for (Whole at{0}; at.index < end; at.index += kLanes) highest = max(highest, load(scores, at));
  const float peak = max_of_lanes(highest);
  Floats sums = 0.0f;
  for (Whole at{0}; at.index < end; at.index += kLanes) {
    const Floats weight = exp(load(scores, at) - peak);
    sums = sums + weight;
    store(scores, at, weight);
  }
  const float sum = sum_of_lanes(sums);
  for (Whole at{0}; at.index < end; at.index += kLanes) {
    const Floats kept = mask.probability > 0 ? dropout_factor(mask, mask_row, count_from(at.index)) : 1.0f;
    store(scores, at, load(scores, at) * (1 / sum) * kept);
  }
  clear_scores(scores, end, keys);
  return peak + std::log(sum);
}

inline void run(const Context& context, const call::Attention& call) {
  for_heads(context, call.shape, kAttentionScratch, [&](Head& head) {
    const float* q = head.gather(head.part_of(call.qkv, Role::kQuery), head.scale);
    const float* k_blocks = head.transpose_blocks(head.gather(head.part_of(call.qkv, Role::kKey)));
    const float* v = head.gather(head.part_of(call.qkv, Role::kValue));
    float* y = head.take_matrix();
    float* scores = head.take_scores();
    for (int64_t first = 0; first < head.length; first += kAttentionBlock) {
      const int64_t keys = std::min(first + kAttentionBlock, head.length);
      head.compare(scores, q + first * head.size, k_blocks, keys - first, keys);
      for (int64_t query = first; query < keys; ++query) {
        const int64_t row = head.first_row + query;
        call.log_sum_exp[row] = softmax_row(scores + (query - first) * head.score_stride, query, keys, call.mask, row);
      }
      head.mix_keys(y + first * head.size, scores, v, keys - first, keys);
    }
    head.scatter(head.in_output(call.y), y);
  });
}

/// Turns one query's scores into the probabilities that forward used, and their gradient into that of the scores.
/// `expected` is the mean of that gradient under the probabilities, which equals dy . y.
HWY_INLINE void softmax_row_backward(float* scores, float* gradient, int64_t query, int64_t keys, float log_sum_exp,
                                     float expected, const DropoutMask& mask, int64_t mask_row) {
  const int64_t end = hide_future(scores, query);
  for (Whole at{0}; at.index < end; at.index += kLanes) {
    const Floats probability = exp(load(scores, at) - log_sum_exp);
    const Floats kept = mask.probability > 0 ? dropout_factor(mask, mask_row, count_from(at.index)) : 1.0f;
    store(scores, at, probability * kept);
    store(gradient, at, probability * fma(load(gradient, at), kept, -expected));
  }
  clear_scores(scores, end, keys);
  clear_scores(gradient, end, keys);
}

/// What each query head adds to the gradients of a key and a value that it shares. Keeping these apart until all are
/// done lets any thread take any head, and still gives one order of addition.
class SharedGradients {
 public:
  SharedGradients(const Context& context, const call::AttentionShape& shape)
      : context_(context),
        shape_(shape),
        head_floats_(2 * Head::matrix_floats(shape)),
        memory_(context.device, needed() ? shape.batch * shape.heads * head_floats_ : 0) {}

  bool needed() const { return shape_.group_size > 1; }
  float* of(int64_t head, Role role) const {
    return memory_.data() + head * head_floats_ + (role == Role::kValue ? head_floats_ / 2 : 0);
  }

  void write_sums(Out dqkv, Role role) const {
    const int64_t rows = shape_.batch * shape_.groups() * shape_.length;
    for_rows(context_, rows, shape_.group_size * shape_.head_size, [&](int64_t row) {
      const int64_t head = row / shape_.length * shape_.group_size;
      const int64_t token = row % shape_.length;
      const Strided<Out> to = in_packed(dqkv, shape_, head, role);
      const float* terms = of(head, role) + token * shape_.head_size;
      for_vectors(0, shape_.head_size, [&](auto at) {
        Floats sum = 0.0f;
        for (int64_t member = 0; member < shape_.group_size; ++member)
          sum = sum + load(terms + member * head_floats_, at);
        store(to.data + token * to.stride, at, sum);
      });
    });
  }

 private:
  const Context& context_;
  call::AttentionShape shape_;
  int64_t head_floats_;
  Scratch<float> memory_;
};

inline void run(const Context& context, const call::AttentionBackward& call) {
  const SharedGradients shared(context, call.shape);
  for_heads(context, call.shape, attention_backward_scratch(call.shape), [&](Head& head) {
    const float* q = head.gather(head.part_of(call.qkv, Role::kQuery), head.scale);
    const float* k = head.gather(head.part_of(call.qkv, Role::kKey));
    const float* k_blocks = head.transpose_blocks(k);
    const float* v_blocks = head.transpose_blocks(head.gather(head.part_of(call.qkv, Role::kValue)));
    const float* y = head.gather(head.in_output(call.y));
    const float* dy = head.gather(head.in_output(call.dy));
    float* dq = head.take_matrix();
    float* dk = shared.needed() ? shared.of(head.index, Role::kKey) : head.take_matrix();
    float* dv = shared.needed() ? shared.of(head.index, Role::kValue) : head.take_matrix();
    float* scores = head.take_scores();
    float* dscores = head.take_scores();
    for (int64_t first = (head.length - 1) / kAttentionBlock * kAttentionBlock; first >= 0; first -= kAttentionBlock) {
      const int64_t keys = std::min(first + kAttentionBlock, head.length);
      const int64_t rows = keys - first;
      const int64_t block = first * head.size;
      head.compare(scores, q + block, k_blocks, rows, keys);
      head.compare(dscores, dy + block, v_blocks, rows, keys);
      for (int64_t query = first; query < keys; ++query) {
        const int64_t row = head.first_row + query;
        const int64_t in_block = (query - first) * head.score_stride;
        const float expected = sum_over(
            head.size, [&](auto at) { return load(dy + query * head.size, at) * load(y + query * head.size, at); });
        softmax_row_backward(scores + in_block, dscores + in_block, query, keys, call.log_sum_exp[row], expected,
                             call.mask, row);
      }
      head.mix_keys(dq + block, dscores, k, rows, keys);
      head.mix_queries(dk, dscores, q + block, rows, keys);
      head.mix_queries(dv, scores, dy + block, rows, keys);
    }
    head.scatter(head.part_of(call.dqkv, Role::kQuery), dq, head.scale);
    if (shared.needed()) return;
    head.scatter(head.part_of(call.dqkv, Role::kKey), dk);
    head.scatter(head.part_of(call.dqkv, Role::kValue), dv);
  });
  if (!shared.needed()) return;
  shared.write_sums(call.dqkv, Role::kKey);
  shared.write_sums(call.dqkv, Role::kValue);
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
