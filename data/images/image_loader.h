#pragma once

#include <future>
#include <list>

#include "data/images/image_set.h"
#include "data/images/preprocess.h"
#include "fsdp/data.h"

namespace fsdp::data {

/// Decodes and preprocesses batches on threads of its own, while the model works on an earlier one.
class ImageLoader {
 public:
  ImageLoader(ImageSet images, models::ImageInput input, const Augmentation& augmentation, int threads);
  ImageLoader(const ImageLoader&) = delete;
  ImageLoader& operator=(const ImageLoader&) = delete;

  const ImageSet& images() const { return images_; }

  /// Starts on a batch, unless it has. Only the last two are kept, and an error waits until the batch is taken.
  void start(const Samples& batch);
  /// Waits until a batch is ready to be taken, and throws what taking it would.
  void wait(const Samples& batch);
  /// Returns values of [samples, height, width, channels]. They are the same whether or not the batch was started.
  std::vector<float> take(const Samples& batch);

 private:
  struct Job {
    Samples batch;
    std::vector<float> values;
    std::vector<std::future<void>> workers;  // The workers come last, so that they end before what they use.
  };

  std::list<Job>::iterator find_or_start(const Samples& batch);

  ImageSet images_;
  models::ImageInput input_;
  Augmentation augmentation_;
  int threads_;
  std::list<Job> jobs_;  // The jobs come last, so that they end before what they use.
};

}  // namespace fsdp::data
