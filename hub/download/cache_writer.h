// Adds files to a model's folder in the Hugging Face cache, beside any number of other processes, of ours or of
// huggingface_hub's. A file grows as blobs/ETAG.incomplete, and becomes blobs/ETAG once its checksum is right. Only
// then does a snapshot link to it, so a kill at any moment loses nothing and leaves nothing that passes for whole.
#pragma once

#include "hub/download/remote_model.h"
#include "hub/download/snapshot.h"

namespace fsdp::hub {

class CacheWriter {
 public:
  /// Takes the model's lock, which keeps other fsdp processes from downloading it too. While another has that, it gives
  /// up as soon as `is_done` returns true.
  CacheWriter(std::string model, Logger log, std::function<void()> poll, const std::function<bool()>& is_done);

  void learn(Snapshot& snapshot, const Listing& listing) const;
  /// Makes the model's name stand for this commit.
  void set_main(const std::string& commit) const;

  /// Returns how much of the file the cache has already.
  int64_t held_bytes(const RemoteFile& file) const;
  void require_room(int64_t bytes) const;
  /// Downloads the file unless its blob is there, and links it. `report` hears how many of its bytes have come.
  void add(RemoteModel& remote, const RemoteFile& file, const std::function<void(int64_t)>& report = {}) const;

 private:
  Path blob(const RemoteFile& file) const { return repository_ / "blobs" / file.etag; }
  Path draft(const RemoteFile& file) const { return blob(file) += ".incomplete"; }
  bool has_blob(const RemoteFile& file) const;
  /// Returns the lock file, which is locked unless `is_done` came first.
  File lock(const std::string& name, const std::function<bool()>& is_done) const;
  bool try_download(RemoteModel& remote, const RemoteFile& file, const std::function<void(int64_t)>& report) const;
  void link(const RemoteFile& file) const;

  std::string model_;
  Logger log_;
  std::function<void()> poll_;
  Path repository_;
  File lock_;
};

}  // namespace fsdp::hub
