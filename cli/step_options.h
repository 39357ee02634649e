#pragma once

#include <limits>

#include "cli/option_parser.h"

namespace fsdp::cli {

inline constexpr uint64_t kMaxSteps = 1'000'000'000;
inline constexpr uint64_t kMaxBatch = uint64_t{1} << 24;
inline constexpr uint64_t kMaxSeed = std::numeric_limits<uint64_t>::max();

inline const std::vector<std::pair<std::string_view, DType>> kDTypes{
    {"fp32", DType::kFloat32}, {"bf16", DType::kBFloat16}, {"fp16", DType::kFloat16}};

void add_image_size_option(OptionParser& parser, data::ImageOptions& options);

/// The options that train, plan and bench share. Some only mean something together, so finish() follows parsing.
class StepOptionReader {
 public:
  StepOptionReader(OptionParser& parser, Inputs& inputs, TrainOptions& options, const char* default_batch);

  void finish() const;

 private:
  enum class Rule : uint8_t { kAdamW, kSgd, kMuon };

  void add_batch_options(Inputs& inputs, const char* default_batch);
  void add_optimizer_options();
  void add_lora_options();
  void add_sharding_options(Inputs& inputs);
  void finish_optimizer() const;
  void finish_lora() const;

  OptionParser& parser_;
  TrainOptions& options_;
  Rule rule_ = Rule::kAdamW;
  bool no_shuffle_ = false, no_reshard_ = false, no_shared_shards_ = false, recompute_ = false;
  AdamW adamw_{.lr = kAutoLr};  // Its rate serves the other rules too.
  std::optional<int64_t> lora_rank_;
  nn::LoraOptions lora_;
  std::optional<double> momentum_;
  std::optional<double> weight_decay_;
};

}  // namespace fsdp::cli
