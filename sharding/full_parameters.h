#pragma once

#include <map>

#include "sharding/engine.h"

namespace fsdp {

/// While it lives, some units' parameters are whole on every rank, in fp32 and under their own names and shapes. That
/// takes as much device memory as they would without sharding; a state dict takes none.
///
/// Making it is collective, and needs an idle engine, which stays idle until it ends.
class FullParameters {
 public:
  enum class Edits : uint8_t {
    kKeep,  // At the end, each rank keeps the slice that it owns. Replicas must make the same edits.
    kDiscard,
  };

  FullParameters(Engine& engine, std::vector<UnitId> units, Edits edits = Edits::kKeep);
  FullParameters(const FullParameters&) = delete;
  FullParameters& operator=(const FullParameters&) = delete;
  /// Never communicates. An exception that ends the scope discards the edits.
  ~FullParameters();

  void discard_edits() { edits_ = Edits::kDiscard; }

  /// On the device, for the compute stream. A tied parameter is there under each of its names.
  const std::map<std::string, Tensor>& tensors() const { return tensors_; }
  const Tensor& operator[](const std::string& name) const;
  /// All of those but a base and what is quantised, whose edits could not be kept.
  const std::vector<Tensor>& editable() const { return editable_; }

 private:
  struct Summoned {
    FlatParameter* flat;
    Tensor full;
    Event written_back;
  };

  void mark(TrainingState state) noexcept;
  void release() noexcept;

  Engine& engine_;
  std::vector<UnitId> units_;
  Edits edits_;
  std::vector<Summoned> summoned_;
  std::map<std::string, Tensor> tensors_;
  std::vector<Tensor> editable_;
  int exceptions_at_birth_ = std::uncaught_exceptions();
};

}  // namespace fsdp
