#include "tests/emulator/machine.h"

#include <fmt/core.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <sstream>

namespace fsdp::emulator {
namespace {

template <class T>
void read_variable(const char* name, T& value) {
  const char* text = std::getenv(name);
  if (text == nullptr) return;
  std::istringstream stream(text);
  expect(stream >> value && stream.eof(), fmt::format("{} must be a number, not '{}'", name, text));
}

std::vector<int> visible_buses(int count) {
  std::vector<int> buses;
  if (const char* list = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream stream(list);
    for (int bus = 0; stream >> bus && bus >= 0 && bus < count; stream.ignore()) buses.push_back(bus);
  } else {
    for (int bus = 0; bus < count; ++bus) buses.push_back(bus);
  }
  return buses;
}

/// Explains the crashes that the emulator provokes, then lets the fault happen again under the earlier handler.
template <int kSignal>
void explain_signal() {
  static struct sigaction earlier {};
  struct sigaction action {};
  action.sa_handler = [](int) {
    const std::string_view text = kSignal == SIGILL ? "emulated GPU: a kernel made a misaligned access\n"
                                  : inside_kernel()
                                      ? "emulated GPU: a kernel used an address that is not live memory of its GPU\n"
                                      : "emulated GPU: the host used a bad address, perhaps one of device memory\n";
    [[maybe_unused]] const auto written = write(STDERR_FILENO, text.data(), text.size());
    sigaction(kSignal, &earlier, nullptr);
  };
  sigaction(kSignal, &action, &earlier);
}

class Machine {
 public:
  Machine() {
    Settings settings;
    read_variable("FSDP_EMULATOR_SEED", settings.seed);
    read_variable("FSDP_EMULATOR_GPUS", settings.gpus);
    read_variable("FSDP_EMULATOR_MEMORY_BYTES", settings.memory_bytes);
    read_variable("FSDP_EMULATOR_FOREIGN_BYTES", settings.foreign_bytes);
    reset(settings);
    explain_signal<SIGSEGV>();
    explain_signal<SIGILL>();
  }

  void reset(const Settings& settings) {
    for (const auto& each : gpus_) {
      expect(each->live_handles == 0 && each->memory.live_bytes() == 0, "a stream, an event or memory has leaked");
    }
    gpus_.clear();
    for (const int bus : visible_buses(settings.gpus)) gpus_.push_back(std::make_unique<Gpu>(size(), bus, settings));
  }

  int size() const { return static_cast<int>(gpus_.size()); }
  Gpu& operator[](int ordinal) { return *gpus_.at(ordinal); }

 private:
  std::vector<std::unique_ptr<Gpu>> gpus_;
};

Machine& machine() {
  static auto* const instance = new Machine;  // Never destroyed: other objects' destructors use it at exit.
  return *instance;
}

}  // namespace

void violation(std::string_view message) {
  fmt::print(stderr, "emulated GPU: {}\n", message);
  std::abort();
}

int visible_gpus() { return machine().size(); }

Gpu& gpu(int ordinal) {
  expect(!this_thread().in_host_function, "a host function called CUDA");
  return machine()[ordinal];
}

ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

Gpu& current_gpu() { return gpu(this_thread().ordinal); }

std::shared_ptr<Queue> queue_of(cudaStream_t stream) {
  expect(stream != nullptr, "work was put on the default stream, which our streams do not wait for");
  Gpu& own = current_gpu();
  if (stream == cudaStreamLegacy) {
    std::call_once(own.legacy_stream_made, [&] { own.legacy_stream = own.scheduler.create(); });
    stream = own.legacy_stream;
  }
  auto queue = own.scheduler.find(stream);
  expect(queue != nullptr, "a stream was used that is destroyed, or whose GPU is not current on this thread");
  return queue;
}

void enqueue(cudaStream_t stream, std::function<void()> work) {
  ++current_gpu().launches;
  current_gpu().scheduler.push(queue_of(stream), std::move(work));
}

void enqueue_until(cudaStream_t stream, std::function<bool()> attempt) {
  current_gpu().scheduler.push_external(queue_of(stream), std::move(attempt));
}

void* reach_bytes(const void* data, int64_t bytes, std::string_view what) {
  if (bytes == 0) return nullptr;
  void* found = current_gpu().memory.find(data, bytes);
  if (found == nullptr) {
    violation(
        fmt::format("{}: {} bytes at {} are not live memory of GPU {}", what, bytes, data, this_thread().ordinal));
  }
  return found;
}

void reset(const Settings& settings) {
  machine().reset(settings);
  this_thread() = {};
}

Counters counters(int ordinal) {
  const Gpu& its = gpu(ordinal);
  return {its.launches,     its.allocations,  its.synchronizations, its.memory.live_bytes(),
          its.live_handles, its.communicators};
}

}  // namespace fsdp::emulator
