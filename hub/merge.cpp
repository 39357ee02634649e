#include "hub/merge.h"

#include <algorithm>

#include "collectives/agreement.h"
#include "nn/lora.h"
#include "nn/module_access.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "sharding/weights_writer.h"

namespace fsdp::models {
namespace {

using nn::ModuleAccess;

std::vector<float> transposed(const std::vector<float>& matrix, int64_t rows) {
  const int64_t columns = std::ssize(matrix) / std::max<int64_t>(rows, 1);
  std::vector<float> result(matrix.size());
  for (int64_t i = 0; i < std::ssize(matrix); ++i) result[i % columns * rows + i / columns] = matrix[i];
  return result;
}

/// What an adapter adds to its layer's weight. Each element is summed in the order of the rank and by itself, so it has
/// the same bits however the weight is cut into shards and chunks.
class LowRankProduct {
 public:
  LowRankProduct(const nn::Linear& layer, const nn::LoraOptions& options, std::vector<float> a, std::vector<float> b)
      : rank_(options.rank), columns_(layer.weight.shape()[1]), scale_(options.scale()) {
    if (layer.layout() == nn::WeightLayout::kOutIn) {
      left_ = std::move(b);
      right_ = std::move(a);
    } else {
      left_ = transposed(a, rank_);
      right_ = transposed(b, layer.outputs());
    }
  }

  /// `weights` has the elements from `first` on.
  void add_to(int64_t first, const Tensor& weights) const {
    std::vector<float> sums;
    for (std::span rest = weights.values<float>(); !rest.empty(); rest = rest.subspan(sums.size())) {
      const int64_t row = first / columns_, column = first % columns_;
      sums.assign(std::min(columns_ - column, std::ssize(rest)), 0);
      for (int64_t inner = 0; inner < rank_; ++inner) {
        const float factor = left_[row * rank_ + inner];
        const float* terms = &right_[inner * columns_ + column];
        for (size_t i = 0; i < sums.size(); ++i) sums[i] += factor * terms[i];
      }
      for (size_t i = 0; i < sums.size(); ++i) rest[i] += scale_ * sums[i];
      first += std::ssize(sums);
    }
  }

 private:
  int64_t rank_, columns_;
  float scale_;
  std::vector<float> left_, right_;
};

Slot slot_of(Engine& engine, const nn::Parameter& parameter) {
  return weights_slot(engine, ModuleAccess::binding(parameter)->id);
}

/// Collective.
std::vector<float> gather_matrix(Engine& engine, const nn::Parameter& matrix) {
  std::vector<float> whole(matrix.shape().numel());
  Staging staging;
  broadcast_slot(engine, slot_of(engine, matrix), staging, [&](int64_t first, const Tensor& values) {
    std::ranges::copy(values.values<float>(), whole.begin() + first);
  });
  return whole;
}

std::vector<float> read_matrix(const Adapter::StoredMatrix& matrix) {
  std::vector<float> whole(matrix.shape.numel());
  matrix.read(0, Tensor::borrow(whole));
  return whole;
}

std::map<std::string, nn::Parameter> adapter_matrices(const nn::Module& model) {
  std::map<std::string, nn::Parameter> matrices;
  for (const nn::Linear* layer : nn::adapted_layers(model)) {
    for (const nn::Parameter& matrix : {layer->adapter()->a, layer->adapter()->b}) matrices[matrix.name()] = matrix;
  }
  return matrices;
}

}  // namespace

void merge_adapter(const nn::Module& model, const Adapter& adapter) {
  const auto change = [&](const nn::Parameter& parameter, const std::function<ReadWeights(ReadWeights)>& wrap) {
    const std::optional<PretrainedValues> base = ModuleAccess::spec(parameter).pretrained;
    require(base.has_value(), "{} is for a base that has weights for '{}'. Load them", adapter.origin,
            parameter.name());
    ModuleAccess::set_first_values(parameter, {wrap(base->read), derive_key(base->files_hash, adapter.hash)});
    ModuleAccess::storage(parameter).exact = WeightFormat::kFloat32;
  };
  for (const nn::Parameter& parameter : model.parameters()) {
    if (!adapter.quantized.contains(parameter.name())) continue;
    change(parameter,
           [&](ReadWeights base) { return as_stored(std::move(base), parameter.shape().numel(), WeightFormat::kNf4); });
  }
  // Parameters are read one after another, so only the product for the latest is kept.
  const auto latest = std::make_shared<std::pair<const nn::Linear*, std::optional<LowRankProduct>>>();
  for (const Adapter::Layer& layer : adapter.layers_of(model)) {
    change(layer.linear->weight, [&](ReadWeights base) {
      return [base = std::move(base), layer, options = adapter.options, latest](int64_t first, const Tensor& to) {
        if (latest->first != layer.linear) {
          *latest = {layer.linear, LowRankProduct(*layer.linear, options, read_matrix(layer.a), read_matrix(layer.b))};
        }
        base(first, to);
        latest->second->add_to(first, to);
      };
    });
  }
}

void save_merged_weights(const nn::Module& model, Engine& engine, const Path& folder, const ExportOptions& options) {
  std::map<std::string, const nn::Linear*> adapted;
  for (const nn::Linear* layer : nn::adapted_layers(model)) adapted[layer->weight.name()] = layer;
  const std::map<std::string, nn::Parameter> matrices = adapter_matrices(model);
  std::vector<Slot> slots = model_slots(engine);
  std::erase_if(slots, [&](const Slot& slot) { return matrices.contains(slot.names.front()); });
  save_weights(engine, slots, folder, options, [&](const Slot& slot) -> ChunkVisitor {
    const auto found = adapted.find(slot.names.front());
    if (found == adapted.end()) return {};
    const nn::LoraAdapter& adapter = *found->second->adapter();
    std::vector<float> a = gather_matrix(engine, adapter.a);
    return std::bind_front(&LowRankProduct::add_to, LowRankProduct(*found->second, adapter.options, std::move(a),
                                                                   gather_matrix(engine, adapter.b)));
  });
}

void save_adapter_weights(const nn::Module& model, Engine& engine, const Path& folder,
                          const AdapterDescription& description) {
  engine.require_idle("save an adapter");
  const std::map<std::string, nn::Parameter> matrices = adapter_matrices(model);
  std::map<std::string, Shape> shapes;
  for (const auto& [name, matrix] : matrices) shapes[name] = matrix.shape();
  auto next = matrices.begin();
  const auto read_next = [&](const std::string& /*name*/, const Tensor& to) {
    std::ranges::copy(gather_matrix(engine, (next++)->second), to.values<float>().begin());
  };
  // Rank 0 keeps in step after a failure, so that all hear of it together.
  std::exception_ptr failure;
  try {
    if (engine.host().rank() == 0) write_adapter(folder, description, shapes, read_next);
  } catch (const PeerError&) {
    throw;
  } catch (const Error&) {
    failure = std::current_exception();
  }
  for (; next != matrices.end(); ++next) gather_matrix(engine, next->second);
  together(engine.host(), "adapter saved", [&] {
    if (failure) std::rethrow_exception(failure);
  });
}

void load_adapter_weights(const nn::Module& model, Engine& engine, const Adapter& adapter) {
  Staging staging;
  const auto load = [&](const nn::Parameter& parameter, const Adapter::StoredMatrix& matrix) {
    const Slot slot = slot_of(engine, parameter);
    staging.for_each_chunk(slot.held_by(engine.groups().shard_host().rank()), slot.dtype,
                           [&](int64_t first, const Tensor& values) {
                             matrix.read(first, values);
                             slot.write(first, values);
                           });
  };
  engine.update_shards([&] {
    for (const Adapter::Layer& layer : adapter.layers_of(model)) {
      const nn::LoraAdapter* own = layer.linear->adapter();
      require(own != nullptr, "{} is another model's adapter, since it has one for '{}'", adapter.origin,
              layer.linear->path());
      load(own->a, layer.a);
      load(own->b, layer.b);
    }
  });
}

}  // namespace fsdp::models
