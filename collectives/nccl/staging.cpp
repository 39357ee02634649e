#include "collectives/nccl/staging.h"

#include <array>

namespace fsdp {

bool NcclStaging::folds(const Collective& collective) const {
  const DType dtype = collective.input.dtype;
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return true;
  if (collective.operation == Operation::kReduceScatter) return deterministic_;
  const bool floats = dtype == DType::kFloat32 || dtype == DType::kFloat64;
  return floats && (deterministic_ || collective.reduction == Reduction::kMax);
}

int64_t NcclStaging::chunk_numel(DType dtype) const {
  return std::max<int64_t>(kChunkBytes / ranks_ / Pool::kAlignment, 1) * Pool::kAlignment / size_of(dtype);
}

Elements NcclStaging::chunk_buffer(int64_t index, int64_t numel, DType dtype) const {
  return {block_.data() + index % kBuffers * chunk_numel(dtype) * ranks_ * size_of(dtype), numel * ranks_, dtype};
}

int64_t NcclStaging::bytes_for(const Collective& collective) const {
  const bool scatters = collective.operation == Operation::kReduceScatter;
  if (ranks_ == 1 || (!scatters && collective.operation != Operation::kAllReduce)) return 0;
  if (!folds(collective)) return scatters && collective.scatter.add ? collective.output.bytes() : 0;
  const DType dtype = collective.input.dtype;
  return std::min(collective.output.numel, kBuffers * chunk_numel(dtype)) * ranks_ * size_of(dtype);
}

void NcclStaging::prepare(const Collective& collective) {
  const int64_t bytes = bytes_for(collective);
  if (bytes <= block_.bytes()) return;
  block_.fence(stream_.record());
  block_ = {};
  block_ = device_.pool(Use::kStaging).allocate(bytes, stream_);
}

void pipeline_chunks(int64_t chunks, Stream& main, Stream* side, const ChunkWork& transfer, const ChunkWork& fold) {
  std::array<Event, NcclStaging::kBuffers> folded;  // After each of these, its buffer is free again.
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    Event& buffer_free = folded.at(chunk % NcclStaging::kBuffers);
    main.wait(std::exchange(buffer_free, {}));
    transfer(chunk, main);
    if (chunk + 1 == chunks) {
      fold(chunk, main);  // The last fold has no transfer to overlap.
    } else {
      side->follow(main);
      fold(chunk, *side);
      buffer_free = side->record();
    }
  }
  for (const Event& each : folded) main.wait(each);
}

}  // namespace fsdp
