// Usage: resnet_logits MODEL IMAGES LOGITS
//
// Writes the fp32 logits that a model gives the safetensors file's "images", since no command shows any.
#include <cstdio>

#include "fsdp/models.h"
#include "nn/autograd.h"
#include "tests/support/jobs.h"

namespace fsdp {
namespace {

void write_logits(const test::Rank& rank, const std::string& name, const Path& from, const Path& to) {
  Job job = test::open_engine_job(rank);
  nn::JobContext context(job);
  const auto model = models::load_resnet(name);
  model->shard(context, {});
  model->eval();

  const SafetensorsReader reader(from);
  const Shape shape = reader.tensors().at("images").shape;
  std::vector<float> images(shape.numel());
  reader.read("images", 0, Tensor::borrow(images));
  const nn::NoGrad no_grad(context);
  const std::vector logits = to_host<float>(rank.device(), value_of(model(nn::Variable(context, images, shape))));
  write_file(to, {reinterpret_cast<const char*>(logits.data()), logits.size() * sizeof(float)});
}

}  // namespace
}  // namespace fsdp

int main(int argc, char** argv) try {
  if (argc != 4) return 2;
  fsdp::test::run_ranks(1, [&](const auto& rank) { fsdp::write_logits(rank, argv[1], argv[2], argv[3]); });
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
