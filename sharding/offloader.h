#pragma once

#include <map>
#include <optional>

#include "kernels/backend.h"
#include "sharding/file_sweeper.h"
#include "sharding/offload.h"

namespace fsdp {

/// Keeps stores on the device, in host memory or in files, and gives the rest of the engine one way to use them all.
/// It must outlive them.
class Offloader {
 public:
  Offloader(Backend& backend, const OffloadOptions& options);
  Offloader(const Offloader&) = delete;
  Offloader& operator=(const Offloader&) = delete;
  ~Offloader();

  /// True if stores are in the device's own memory, where its kernels and collectives use them in place.
  bool resident() const { return uploads_ == nullptr; }

  /// Zeros. Disk space is claimed at once, so that a disk that is too small fails here and not in the middle of a step.
  Store allocate(int64_t numel, DType dtype, Use use);

  /// What has been allocated for a use off the device, in host memory or in files.
  int64_t offloaded_bytes(Use use) const { return offloaded_bytes_.at(static_cast<size_t>(use)); }

  /// Where to enqueue read() and write(), on behalf of `user`: there, unless the copies should run beside it.
  Stream& uploads(Stream& user) const { return resident() ? user : *uploads_; }
  Stream& downloads(Stream& user) const { return resident() ? user : *downloads_; }
  /// Copy between a whole store and a tensor on the device, and return the event of their completion.
  Event read(Stream& uploads, const Tensor& to, Store& from) const;
  Event write(Stream& downloads, Store& to, const Tensor& from) const;

  /// Copy between a host tensor and the elements from `first` on. They block, and follow the compute stream.
  void load(const Tensor& to, const Store& from, int64_t first) const;
  void save(const Store& to, int64_t first, const Tensor& from) const;

  /// The store's memory, once no transfer is using it. Throws if it is in a file.
  Tensor expose(const Store& store) const;

  /// Where kernels work on stores: the compute stream, or a thread of the host's if a GPU cannot reach them.
  Executor updater() const;
  /// Has `body` enqueue kernels on updater() for every element of the stores. The first is defined, and the others are
  /// as long or undefined.
  void sweep(std::initializer_list<Swept> stores, const SweepBody& body);

 private:
  struct OffloadFile {
    std::weak_ptr<const File> file;  // It goes with the last of its stores.
    int64_t bytes = 0;
  };

  void start_host_updater();
  void make_room_for_files() const;
  Span transfer(Stream& stream, std::string_view name, int64_t bytes) const;
  void sweep_in_memory(std::initializer_list<Swept> stores, const SweepBody& body);
  Store allocate_in_file(int64_t numel, DType dtype, Use use);

  Backend& backend_;
  OffloadOptions options_;
  std::map<Use, OffloadFile> files_;
  std::array<int64_t, kUses.size()> offloaded_bytes_{};
  Tensor upload_staging_, download_staging_;  // Between files and a GPU.
  std::unique_ptr<Backend> host_backend_;
  std::unique_ptr<Stream> now_, worker_, uploads_, downloads_;
  std::optional<FileSweeper> sweeper_;
};

}  // namespace fsdp
