#include "sharding/spec.h"

#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp {

std::string_view to_string(Phase phase) {
  switch (phase) {
    case Phase::kForward: return "forward";
    case Phase::kBackward: return "backward";
    case Phase::kRecompute: return "recomputation";
  }
  return "unknown";
}

std::string_view to_string(TrainingState state) {
  switch (state) {
    case TrainingState::kIdle: return "idle";
    case TrainingState::kForward: return "in forward";
    case TrainingState::kBackwardPre: return "in backward, before its reduction";
    case TrainingState::kBackwardPost: return "in backward, after its reduction";
    case TrainingState::kSummoned: return "summoned";
  }
  return "unknown";
}

std::string describe(const UnitSpec& spec) {
  int64_t numel = 0;
  uint64_t details = 0;
  uint64_t files = 0;
  for (const ParameterSpec& each : spec.parameters) {
    numel += each.shape.numel();
    details = derive_key(
        details, fmt::format("{} {} {} {} {} {} {}", each.name, each.shape, each.trainable,
                             static_cast<int>(each.init.kind), each.init.value, to_string(each.format), each.base));
    if (each.pretrained) files = derive_key(derive_key(files, each.name), each.pretrained->files_hash);
  }
  for (const BufferSpec& each : spec.buffers) {
    details = derive_key(details, fmt::format("{} {} {}", each.name, each.shape, each.dtype));
  }
  const Precision& precision = spec.precision;
  details = derive_key(details, to_string(precision.buffers.value_or(precision.parameters)));
  return fmt::format("{} tensors, {} elements, {}/{}{}{}, layout {:08x}{}", spec.parameters.size(), numel,
                     precision.parameters, precision.reduce, spec.reshard_after_forward ? "" : ", no reshard",
                     spec.flatten ? "" : ", unflattened", static_cast<uint32_t>(details),
                     files == 0 ? "" : fmt::format(", pretrained weights {:08x}", static_cast<uint32_t>(files)));
}

}  // namespace fsdp
