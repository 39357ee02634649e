#include "data/images/image_loader.h"

#include <algorithm>

namespace fsdp::data {

ImageLoader::ImageLoader(ImageSet images, models::ImageInput input, const Augmentation& augmentation, int threads)
    : images_(std::move(images)), input_(std::move(input)), augmentation_(augmentation), threads_(threads) {}

void ImageLoader::start(const Samples& batch) {
  find_or_start(batch);
  while (jobs_.size() > 2) jobs_.pop_front();
}

void ImageLoader::wait(const Samples& batch) {
  std::list<Job> awaited;  // A job that fails is dropped.
  awaited.splice(awaited.end(), jobs_, find_or_start(batch));
  for (std::future<void>& worker : awaited.front().workers) worker.get();
  awaited.front().workers.clear();
  jobs_.splice(jobs_.begin(), awaited);
}

std::vector<float> ImageLoader::take(const Samples& batch) {
  std::list<Job> taken;
  taken.splice(taken.end(), jobs_, find_or_start(batch));
  for (std::future<void>& worker : taken.front().workers) worker.get();
  return std::move(taken.front().values);
}

std::list<ImageLoader::Job>::iterator ImageLoader::find_or_start(const Samples& batch) {
  if (const auto found = std::ranges::find(jobs_, batch, &Job::batch); found != jobs_.end()) return found;
  const int64_t numel = input_.height * input_.width * input_.channels;
  const auto job = jobs_.insert(jobs_.end(), Job{batch, std::vector<float>(batch.size() * numel)});
  const auto work = [this, job, numel](int64_t first) {
    for (int64_t i = first; i < job->batch.size(); i += threads_) {
      preprocess(images_.store->read(images_.entries[job->batch.indices[i]].image), input_,
                 augmentation_.at(job->batch.position + i, input_), std::span(job->values).subspan(i * numel, numel));
    }
  };
  for (int64_t first = 0; first < std::min<int64_t>(threads_, batch.size()); ++first) {
    job->workers.push_back(std::async(std::launch::async, work, first));
  }
  return job;
}

}  // namespace fsdp::data
