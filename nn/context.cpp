#include "nn/context.h"

#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::nn {

void Context::seed_dropout(uint64_t key, int64_t first_sample, std::optional<int64_t> samples) {
  mode_.dropout_key = key;
  mode_.first_sample = first_sample;
  mode_.samples = samples;
  mode_.masks_drawn = 0;
}

kernels::DropoutMask Context::next_mask(float probability, int64_t extent, int64_t rows_per_slice) {
  require(probability >= 0 && probability < 1, "dropout needs a probability of at least 0 and below 1, not {}",
          probability);
  const uint64_t key = derive_key(mode_.dropout_key, mode_.masks_drawn++);
  if (mode_.samples.value_or(extent) == extent) return {probability, key, mode_.first_sample * rows_per_slice};
  // These rows cannot be told apart by sample, so each batch gets a key of its own.
  return {probability, derive_key(key, static_cast<uint64_t>(mode_.first_sample)), 0};
}

InScope::~InScope() {
  context_.scope_ = std::shared_ptr(context_.scope_->outer());
  if (context_.scope_ == nullptr) context_.finish_forward();
}

NoGrad::NoGrad(Context& context) : context_(context), before_(std::exchange(context.mode().grad_enabled, false)) {}

NoGrad::~NoGrad() { context_.mode().grad_enabled = before_; }

Autocast::Autocast(Context& context, std::optional<DType> dtype) : context_(context), before_(context.autocast()) {
  if (dtype) require(is_compute_type(*dtype), "autocast takes fp32, bf16 or fp16, not {}", *dtype);
  context.mode().autocast = dtype;
}

Autocast::~Autocast() { context_.mode().autocast = before_; }

}  // namespace fsdp::nn
