#pragma once

#include "runtime/device.h"

namespace fsdp {

/// How fast a rank's hardware is taken to be. All but the last two are per second.
struct Rates {
  /// Round figures for a server's cores with fp32, or for an H100 with or without its tensor cores.
  static Rates of_cpu(int threads);
  static Rates of_gpu(bool half_precision);

  double flops = 1;
  double memory_bytes = 1;
  double link_bytes = 1;     // What a rank can send within its host.
  double network_bytes = 1;  // What a rank can send to other hosts.
  double host_bytes = 20e9;  // What passes between a GPU and its host, or through the host's update.
  double disk_bytes = 1e9;
  double launch_seconds = 0;  // The fixed cost of a kernel.
  double call_seconds = 0;    // The fixed cost of a collective.
};

/// A CPU or a GPU that is not there. Its pools hand out addresses with no memory behind them, and so count what the
/// real ones would hold. Its streams run nothing, and only keep the time that the work of a timeline would take.
/// Whatever is downloaded is zero.
class DryDevice final : public Device {
 public:
  DryDevice(Space space, const Rates& rates);
  ~DryDevice() override;

  std::string name() const override { return space() == Space::kHost ? "cpu" : "cuda"; }
  bool dry() const override { return true; }
  Stream& compute() override { return *compute_; }
  std::unique_ptr<Stream> make_stream() override;
  std::unique_ptr<Stream> make_host_stream() override;
  /// Makes a stream whose simulated work delays the host, as a real inline stream's does.
  std::unique_ptr<Stream> make_inline_stream();
  void upload(void* /*to*/, const void* /*from*/, int64_t /*bytes*/) override {}
  void download(void* to, const void* from, int64_t bytes) override;

  /// Counts what a collective on `stream` sends to other hosts, and queues it behind other users of the network.
  void send_over_network(Stream& stream, int64_t bytes);
  int64_t network_bytes() const { return network_bytes_; }

  /// Returns addresses for memory that is in no pool.
  std::byte* invent_addresses(int64_t bytes);

  struct Clocks;

 private:
  DryDevice(const std::shared_ptr<Allocator>& own, const Rates& rates);

  std::shared_ptr<Allocator> addresses_;
  std::shared_ptr<Clocks> clocks_;
  std::unique_ptr<Stream> compute_;
  int64_t network_bytes_ = 0;
};

}  // namespace fsdp
