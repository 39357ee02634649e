// SwAV (Caron et al., 2020) learns from images without labels. Crops of each image are scored against prototypes, and
// every crop is trained to predict the prototypes that another crop of the same image is assigned to.
#pragma once

#include "fsdp/models/regnet.h"
#include "fsdp/nn/group.h"

namespace fsdp::models {

struct SwavHeadOptions {
  int64_t hidden = 0;  // The width of the hidden layer, where 0 means that of the features.
  int64_t embedding = 128;
  int64_t prototypes = 3000;
};

/// Projects features onto the unit sphere, and scores them against each prototype.
class SwavHead : public nn::Module {
 public:
  explicit SwavHead(int64_t features, const SwavHeadOptions& options = {});

  nn::Variable forward(const nn::Variable& features) const;

  /// Makes an unflattened unit of the prototypes, and a unit of the rest.
  void shard(nn::JobContext& context, const nn::ShardOptions& options);

  /// Scales each prototype to length 1, so that scores are cosines. Collective, and for the time between steps.
  void normalize_prototypes(nn::JobContext& context) const;
  /// Keeps the next update from moving the prototypes, as SwAV does early in training. Collective.
  void drop_prototype_gradients(nn::JobContext& context) const;

 private:
  nn::Handle<nn::Sequential> projection_;
  nn::Handle<nn::Linear> prototypes_;
};

class Swav : public nn::Module {
 public:
  explicit Swav(const RegNetOptions& trunk_options, const SwavHeadOptions& head_options = {});

  /// Each batch has one or more crops of the same size, and passes through the trunk by itself. The scores are
  /// [images, prototypes], in the order of the images.
  nn::Variable forward(const std::vector<nn::Variable>& batches) const;

  /// Shards the trunk and the head, as they do.
  void shard(nn::JobContext& context, const nn::ShardOptions& options);

  const nn::Handle<RegNet> trunk;
  const nn::Handle<SwavHead> head;
};

struct SwavLossOptions {
  int64_t crops = 2;
  /// These crops, usually the largest, are assigned to prototypes. Every other crop predicts each of them.
  std::vector<int64_t> assigned_crops = {0, 1};
  float temperature = 0.1F;
  /// These two are Sinkhorn's, which spreads the samples of all ranks evenly over the prototypes.
  float epsilon = 0.05F;
  int iterations = 3;
};

/// Returns the sum over this rank's samples of their mean cross entropy between an assignment and a prediction. Divide
/// it as nn/functional.h says of any loss. The scores have a row for each sample's first crop, then for each one's
/// second, and so on. Collective over `group`, whose ranks may have different numbers of samples, or none.
nn::Variable swav_loss_sum(const nn::Variable& scores, const nn::Group& group, const SwavLossOptions& options = {});

}  // namespace fsdp::models
