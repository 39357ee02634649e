#pragma once

#include <map>
#include <optional>

#include "kernels/backend.h"
#include "sharding/disk_pipeline.h"
#include "sharding/offload.h"

namespace fsdp {

/// The offloader keeps shard arrays on the device, in host memory or in files, and gives the rest of the engine one way
/// to use them all. It must outlive them.
class Offloader {
 public:
  Offloader(Backend& backend, const OffloadOptions& options);
  Offloader(const Offloader&) = delete;
  Offloader& operator=(const Offloader&) = delete;
  ~Offloader();

  /// True if arrays are in the device's own memory, where its kernels and collectives use them in place.
  bool resident() const { return uploads_ == nullptr; }

  /// Allocates an array of zeros. Disk space is claimed at once, so that a disk that is too small fails here and not in
  /// the middle of a step.
  ShardArray allocate(int64_t numel, DType dtype, Use use);

  /// What has been allocated for a use off the device, in host memory or in files.
  int64_t offloaded_bytes(Use use) const { return offloaded_bytes_.at(static_cast<size_t>(use)); }

  /// Return the stream for read() or write(): `user` itself if arrays are resident, or else one that runs beside it.
  Stream& uploads(Stream& user) const { return resident() ? user : *uploads_; }
  Stream& downloads(Stream& user) const { return resident() ? user : *downloads_; }
  /// Copy between a tensor on the device and the elements from `first` on, and return the event of their completion.
  Event read(Stream& uploads, const Tensor& to, ShardArray& from, int64_t first = 0) const;
  Event write(Stream& downloads, ShardArray& to, const Tensor& from, int64_t first = 0) const;

  /// Copy between a host tensor and the elements from `first` on. They block, and follow the compute stream.
  void load(const Tensor& to, const ShardArray& from, int64_t first) const;
  void save(const ShardArray& to, int64_t first, const Tensor& from) const;

  /// Returns the array's memory, once no transfer is using it. Throws if it is in a file.
  Tensor expose(const ShardArray& array) const;

  /// Where kernels work on arrays: the compute stream, or a thread of the host's if a GPU cannot reach them.
  Executor updater() const;
  /// Has `body` enqueue kernels on updater() for every element of the arrays. The first is defined, and the others are
  /// as long or undefined.
  void for_each_chunk(std::initializer_list<ArrayAccess> arrays, const ChunkKernels& body);

 private:
  struct OffloadFile {
    std::weak_ptr<const File> file;  // It goes with the last of its arrays.
    int64_t bytes = 0;
  };

  void start_host_updater();
  void make_room_for_files() const;
  Span transfer(Stream& stream, std::string_view name, int64_t bytes) const;
  void run_in_memory(std::initializer_list<ArrayAccess> arrays, const ChunkKernels& body);
  ShardArray allocate_in_file(int64_t numel, DType dtype, Use use);

  Backend& backend_;
  OffloadOptions options_;
  std::map<Use, OffloadFile> files_;
  std::array<int64_t, kUses.size()> offloaded_bytes_{};
  Tensor upload_staging_, download_staging_;  // Between files and a GPU.
  std::unique_ptr<Backend> host_backend_;
  std::unique_ptr<Stream> now_, worker_, uploads_, downloads_;
  std::optional<DiskPipeline> disk_;
};

}  // namespace fsdp
