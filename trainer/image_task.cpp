#include "trainer/image_task.h"

#include <algorithm>

#include "nn/autograd.h"
#include "runtime/check.h"

namespace fsdp::trainer {

PlannableTask::StandIns ClassifierTask::stand_ins() const {
  return [this, twin = nn::make<models::ResNet>(model_->options())](int64_t samples, int64_t /*length*/) {
    return std::make_unique<BlankImageTask>(twin, input_, samples);
  };
}

nn::Variable ClassifierTask::logits(nn::Context& context, const data::Batch& batch) const {
  return model_(pixels(context, batch, {batch.size(), input_.height, input_.width, input_.channels}));
}

nn::Variable ClassifierTask::loss(nn::Context& context, const data::Batch& batch) const {
  const nn::Variable wanted(context, labels(batch), {batch.size()});
  return nn::cross_entropy_sum(logits(context, batch), wanted);
}

Task::Score ClassifierTask::score(nn::Context& context, const data::Batch& batch) const {
  const std::vector<int32_t> wanted = labels(batch);
  const nn::Variable scores = logits(context, batch);
  const std::vector<float> values = to_host<float>(context.device(), value_of(nn::cast(scores, DType::kFloat32)));
  const int64_t classes = scores.shape().columns();
  int64_t correct = 0;
  for (int64_t i = 0; i < batch.size(); ++i) {
    const std::span row = std::span(values).subspan(i * classes, classes);
    if (std::ranges::max_element(row) - row.begin() == wanted[i]) ++correct;
  }
  return {nn::cross_entropy_sum(scores, nn::Variable(context, wanted, {batch.size()})), correct};
}

int64_t ClassifierTask::usual_micro_batch() const {
  constexpr int64_t kPixels = 32 * 224 * 224;
  constexpr int64_t kMost = 256;
  return std::clamp<int64_t>(kPixels / (input_.height * input_.width), 2, kMost);
}

void ClassifierTask::check_training_round(int64_t samples) const {
  require(samples > 1 || std::max(input_.height, input_.width) > model_->stride(),
          "each step would have a forward pass with one image on all ranks together, and at {}×{} that leaves batch "
          "norm one value per channel. Change --global-batch or --micro-batch, or give an --image-size above {}",
          input_.width, input_.height, model_->stride());
}

nn::Variable ImageTask::pixels(nn::Context& context, const data::Batch& batch, const Shape& shape) const {
  const Span span(context.device().timeline(), context.device().compute(), "batch", {Activity::kData});
  std::vector<float> values;
  try {
    values = loader_.take(batch);
  } catch (const Error& error) {
    throw BadData(error.what());
  }
  return {context, values, shape};
}

void ImageTask::fetch(const data::Batch& batch) const {
  try {
    loader_.wait(batch);
  } catch (const Error& error) {
    throw BadData(error.what());
  }
}

std::vector<int32_t> ImageTask::labels(const data::Batch& batch) const {
  std::vector<int32_t> found(batch.size());
  std::ranges::transform(batch.samples, found.begin(), [&](int64_t i) { return loader_.images().entries[i].label; });
  return found;
}

std::string ImageTask::describe_samples() const {
  return fmt::format("{} images in {} classes, as {}×{} {}", samples(), loader_.images().classes.size(), input().width,
                     input().height, input().channels == 1 ? "grey" : "RGB");
}

nn::Variable BlankImageTask::pixels(nn::Context& context, const data::Batch& /*batch*/, const Shape& shape) const {
  return make_variable(context, Tensor::empty(context.device(), shape, DType::kFloat32));
}

}  // namespace fsdp::trainer
