// load_by_name tokenizer|source|model NAME [OUT] gets a model as a user's program would, and saves a model in OUT.
#include <cstdio>

#include "fsdp/job.h"
#include "fsdp/models.h"
#include "fsdp/tokenizer.h"

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.at(0) == "tokenizer") {
    std::printf("%d\n", fsdp::Tokenizer::load(words.at(1)).size());
  } else if (words.at(0) == "source") {
    std::printf("%zu\n", fsdp::models::ModelSource::find(words.at(1)).weights.size());
  } else {
    fsdp::Job::run_on_threads(2, [&](fsdp::Job& job) {
      fsdp::nn::JobContext context(job);
      const auto model = fsdp::models::load(words.at(1));
      model->shard(context);
      fsdp::models::save(*model, job, words.at(2));
    });
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "[program] error: %s\n", error.what());
  return 1;
}
