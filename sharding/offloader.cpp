#include "sharding/offloader.h"

#include "kernels/cpu/backend.h"
#include "kernels/kernels.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "runtime/host_stream.h"
#include "sharding/cleanup.h"

namespace fsdp {
namespace {

/// Calls `copy(first, part, staged)` for each part of `on_device` that fits in `staging`.
template <class Copy>
void through(const Tensor& staging, const Tensor& on_device, Copy copy) {
  for (int64_t first = 0; first < on_device.numel(); first += staging.numel()) {
    const Tensor part = on_device.flatten().slice(first, std::min(staging.numel(), on_device.numel() - first));
    copy(first, part, Tensor::borrow(staging.data(), part.numel(), part.dtype()));
  }
}

}  // namespace

Offloader::Offloader(Backend& backend, const OffloadOptions& options)
    : backend_(backend), options_(options), now_(make_inline_stream()) {
  require(options.chunk_numel > 0 && options.chunk_numel % kernels::kSumBlock == 0 && options.threads >= 0,
          "offload needs chunks of a positive multiple of {} elements and 0 or more threads, not {} and {}",
          kernels::kSumBlock, options.chunk_numel, options.threads);
  Device& device = backend.device();
  const bool on_gpu = device.space() != Space::kHost;
  if (options.to == Offload::kNone || (options.to == Offload::kHost && !on_gpu)) return;
  uploads_ = device.make_stream();
  downloads_ = device.make_stream();
  uploads_->set_name("upload");
  downloads_->set_name("download");
  if (on_gpu) start_host_updater();
  if (options.to == Offload::kHost) return;

  if (!device.dry()) make_room_for_files();
  Pool& pool = device.pool(Use::kTransfer);
  disk_.emplace(device, updater().stream, options.chunk_numel);
  if (!on_gpu) return;
  const Shape staged{4 * options.chunk_numel};
  upload_staging_ = Tensor::empty(pool, *uploads_, staged, DType::kFloat32);
  download_staging_ = Tensor::empty(pool, *downloads_, staged, DType::kFloat32);
}

Offloader::~Offloader() {
  // The disk pipeline's memory goes first, and these may still be using it.
  if (worker_) ignoring_failure([&] { worker_->synchronize(); });
}

void Offloader::make_room_for_files() const {
  if (!options_.folder.empty()) make_folder(options_.folder);
  if (const File probe = File::temporary(options_.folder); probe.in_memory()) {
    options_.log.warn(fmt::format("{} is kept in memory, so offloading to it saves none. Choose a folder on a disk",
                                  probe.path().string()));
  }
}

void Offloader::start_host_updater() {
  const int threads = options_.threads > 0 ? options_.threads : usable_cores();
  if (usable_cores() == 1) {
    options_.log.warn(
        "this rank is bound to one core, which will run the whole optimizer. Launch with mpirun --bind-to none, or "
        "give each rank several cores with --map-by slot:PE=N");
  }
  host_backend_ = make_cpu_backend(threads);
  worker_ = backend_.device().make_host_stream();
  worker_->set_name("host update");
}

Executor Offloader::updater() const { return worker_ ? Executor(*host_backend_, *worker_) : Executor(backend_); }

ShardArray Offloader::allocate(int64_t numel, DType dtype, Use use) {
  if (!resident()) offloaded_bytes_.at(static_cast<size_t>(use)) += numel * size_of(dtype);
  if (disk_) return allocate_in_file(numel, dtype, use);
  const Executor on = updater();
  ShardArray array(
      Tensor::empty(backend_.device().pool(resident() ? use : Use::kOffloaded), on.stream, {numel}, dtype));
  kernels::zero(on, array.memory());
  array.after_write(on.stream.record());
  return array;
}

ShardArray Offloader::allocate_in_file(int64_t numel, DType dtype, Use use) {
  if (backend_.device().dry()) return {nullptr, 0, numel, dtype};
  constexpr int64_t kPageBytes = 4096;  // No two arrays share a page, so a write never has to read one first.
  OffloadFile& offload_file = files_[use];
  std::shared_ptr<const File> file = offload_file.file.lock();
  if (file == nullptr) {
    file = std::make_shared<File>(File::temporary(options_.folder));
    offload_file = {file};
  }
  const int64_t end = offload_file.bytes + round_up(numel * size_of(dtype), kPageBytes);
  try {
    file->reserve(end);
  } catch (const Error& error) {
    fail("cannot offload {}: {}", to_string(use), error.what());
  }
  return {std::move(file), std::exchange(offload_file.bytes, end), numel, dtype};
}

Span Offloader::transfer(Stream& stream, std::string_view name, int64_t bytes) const {
  const Activity activity = resident() ? Activity::kKernels : disk_ ? Activity::kDisk : Activity::kTransfer;
  return {backend_.device().timeline(), stream, name, {activity, bytes}};
}

Event Offloader::read(Stream& uploads, const Tensor& to, ShardArray& from, int64_t first) const {
  from.before_read(uploads);
  if (const Span span = transfer(uploads, "read", to.bytes()); upload_staging_.defined()) {
    through(upload_staging_, to, [&](int64_t start, const Tensor& part, const Tensor& staged) {
      from.enqueue_read(uploads, staged, first + start);
      uploads.copy(part.data(), staged.data(), part.bytes());
    });
  } else {
    from.enqueue_read(uploads, to, first);
  }
  Event done = uploads.record();
  from.after_read(done);
  return done;
}

Event Offloader::write(Stream& downloads, ShardArray& to, const Tensor& from, int64_t first) const {
  to.before_write(downloads);
  if (const Span span = transfer(downloads, "write", from.bytes()); download_staging_.defined()) {
    through(download_staging_, from, [&](int64_t start, const Tensor& part, const Tensor& staged) {
      downloads.copy(staged.data(), part.data(), part.bytes());
      to.enqueue_write(downloads, first + start, staged);
    });
  } else {
    to.enqueue_write(downloads, first, from);
  }
  Event done = downloads.record();
  to.after_write(done);
  return done;
}

void Offloader::load(const Tensor& to, const ShardArray& from, int64_t first) const {
  if (resident()) return download(backend_.device(), to, from.memory().slice(first, to.numel()));
  from.before_read(*now_);
  from.enqueue_read(*now_, to, first);
}

void Offloader::save(const ShardArray& to, int64_t first, const Tensor& from) const {
  if (resident()) return upload(backend_.device(), to.memory().slice(first, from.numel()), from);
  to.before_write(*now_);
  to.enqueue_write(*now_, first, from);
}

Tensor Offloader::expose(const ShardArray& array) const {
  require(array.memory().defined(), "shards that are offloaded to disk have no address. Use a state dict");
  if (!resident()) array.before_write(*now_);
  return array.memory();
}

void Offloader::for_each_chunk(std::initializer_list<ArrayAccess> arrays, const ChunkKernels& body) {
  require(arrays.size() <= kMaxChunkedArrays, "for_each_chunk takes at most {} arrays", kMaxChunkedArrays);
  // The host's back end has a timeline of its own, which nobody reads.
  const auto reported = [&](int64_t first, std::span<const Tensor> chunks) {
    int64_t bytes = 0;
    for (const Tensor& chunk : chunks) bytes += chunk.defined() ? chunk.bytes() : 0;
    const Span span(backend_.device().timeline(), *worker_, "update", {Activity::kOptimizer, bytes});
    body(first, chunks);
  };
  const ChunkKernels chosen = worker_ ? ChunkKernels(std::cref(reported)) : std::cref(body);
  disk_ ? disk_->for_each_chunk(arrays, chosen) : run_in_memory(arrays, chosen);
}

void Offloader::run_in_memory(std::initializer_list<ArrayAccess> arrays, const ChunkKernels& body) {
  std::array<Tensor, kMaxChunkedArrays> wholes;
  std::ranges::transform(arrays, wholes.begin(), [](const ArrayAccess& each) { return each.array.memory(); });
  // On the device, the engine orders all arrays against the compute stream at once.
  if (resident()) return body(0, std::span(wholes).first(arrays.size()));

  for (const auto& [array, access] : arrays) {
    access == Access::kRead ? array.before_read(*worker_) : array.before_write(*worker_);
  }
  body(0, std::span(wholes).first(arrays.size()));
  const Event done = worker_->record();
  for (const auto& [array, access] : arrays) access == Access::kRead ? array.after_read(done) : array.after_write(done);
}

}  // namespace fsdp
