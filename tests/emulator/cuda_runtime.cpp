// The calls of CUDA's runtime that the project makes. What a correct program can meet, such as a full memory, gets
// CUDA's error code. What only a wrong one can is a violation.
#include <fmt/core.h>

#include <chrono>
#include <cstring>
#include <memory>
#include <utility>

#include "tests/emulator/kernel.h"
#include "tests/emulator/loading.h"
#include "tests/emulator/machine.h"

using namespace fsdp::emulator;

struct CUevent_st {
  Gpu& gpu;
  Marker marker;
  std::shared_ptr<std::chrono::steady_clock::time_point> passed;  // Null without timing.
};

namespace {

cudaError_t refuse(cudaError_t error) { return this_thread().last_error = error; }

bool exists(int ordinal) { return ordinal >= 0 && ordinal < visible_gpus(); }

Gpu& gpu_of(cudaEvent_t event) { return gpu(event->gpu.ordinal); }

void count_new_handle(Gpu& owner) {
  ++owner.allocations;
  ++owner.live_handles;
}

void free_when_idle(void* data) {
  cudaDeviceSynchronize();
  current_gpu().memory.free(data);
}

}  // namespace

void fsdp::emulator::translate_argument(std::span<std::byte> argument, bool is_pointer) {
  const Memory& memory = current_gpu().memory;
  if (is_pointer) {
    const void* address = nullptr;
    std::memcpy(&address, argument.data(), sizeof address);
    expect(address == nullptr || memory.find(address, 0) != nullptr || memory.pinned(address, 0),
           "a kernel was given an address that is not live memory of its GPU");
  }
  memory.translate(argument);
}

void fsdp::emulator::launch_kernel(std::unique_ptr<const Kernel> kernel, dim3 grid, dim3 block, size_t shared_bytes,
                                   cudaStream_t stream) {
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  const bool block_fits = threads >= 1 && threads <= 1024 && block.z <= 64;
  const bool grid_fits =
      std::min({grid.x, grid.y, grid.z}) >= 1 && grid.x < 1U << 31 && std::max(grid.y, grid.z) < 65536;
  if (!block_fits || !grid_fits) {
    violation(fmt::format("a launch of ({}, {}, {}) blocks of ({}, {}, {}) threads is outside CUDA's limits", grid.x,
                          grid.y, grid.z, block.x, block.y, block.z));
  }
  expect(shared_bytes == 0, "dynamic shared memory is not emulated");
  expect_loaded(kernel->address());
  enqueue(stream,
          [bound = std::shared_ptr(std::move(kernel)), grid, block] { current_gpu().grids.run(*bound, grid, block); });
}

// Errors.

cudaError_t cudaGetLastError() { return std::exchange(this_thread().last_error, cudaSuccess); }

const char* cudaGetErrorName(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "cudaSuccess";
    case cudaErrorMemoryAllocation: return "cudaErrorMemoryAllocation";
    case cudaErrorNoDevice: return "cudaErrorNoDevice";
    case cudaErrorInvalidDevice: return "cudaErrorInvalidDevice";
    default: return "cudaErrorUnknown";
  }
}

const char* cudaGetErrorString(cudaError_t error) { return error == cudaSuccess ? "no error" : "an emulated error"; }

// Devices.

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (visible_gpus() == 0) return refuse(cudaErrorNoDevice);
  *count = visible_gpus();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
  if (!exists(ordinal)) return refuse(cudaErrorInvalidDevice);
  this_thread().ordinal = gpu(ordinal).ordinal;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = current_gpu().ordinal;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int ordinal) {
  if (!exists(ordinal)) return refuse(cudaErrorInvalidDevice);
  *properties = {.name = "emulated GPU"};
  properties->uuid.bytes[0] = static_cast<char>(gpu(ordinal).bus);
  properties->totalGlobalMem = gpu(ordinal).memory.capacity_bytes() + gpu(ordinal).foreign_bytes;
  properties->major = 8;
  properties->multiProcessorCount = 2;  // So few that small tensors take grid-stride loops round more than once.
  properties->warpSize = kWarpSize;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int bytes, int ordinal) {
  if (!exists(ordinal)) return refuse(cudaErrorInvalidDevice);
  *fmt::format_to_n(text, bytes - 1, "0000:{:02x}:00.0", gpu(ordinal).bus).out = '\0';
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  note_loaded(kernel);
  *attributes = {};
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  ++current_gpu().synchronizations;
  current_gpu().scheduler.wait_for_all();
  return cudaSuccess;
}

// Memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const Gpu& own = current_gpu();
  *free = own.memory.capacity_bytes() - own.memory.live_bytes();
  *total = own.memory.capacity_bytes() + own.foreign_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  ++current_gpu().allocations;
  *data = current_gpu().memory.allocate(static_cast<int64_t>(bytes));
  return *data != nullptr ? cudaSuccess : refuse(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* data) {
  if (data == nullptr) return cudaSuccess;
  expect(Memory::on_device(data), "cudaFree was given host memory");
  free_when_idle(data);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned /*flags*/) {
  count_new_handle(current_gpu());
  *data = current_gpu().memory.allocate_pinned(static_cast<int64_t>(bytes));
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) {
  expect(!Memory::on_device(data), "cudaFreeHost was given device memory");
  free_when_idle(data);
  --current_gpu().live_handles;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t count, cudaMemcpyKind kind, cudaStream_t stream) {
  const auto bytes = static_cast<int64_t>(count);
  const bool to_device = Memory::on_device(to);
  const bool from_device = Memory::on_device(from);
  expect(kind == cudaMemcpyDefault || kind == 2 * int{from_device} + int{to_device},
         "a copy names the wrong direction");
  const Memory& memory = current_gpu().memory;
  const bool pageable = !(to_device || memory.pinned(to, bytes)) || !(from_device || memory.pinned(from, bytes));
  auto* target = static_cast<std::byte*>(to_device ? reach(to, bytes, "a copy's destination") : to);
  const auto* source = static_cast<const std::byte*>(from_device ? reach(from, bytes, "a copy's source") : from);
  expect(target + bytes <= source || source + bytes <= target, "a copy's source and destination overlap");
  current_gpu().scheduler.push(queue_of(stream), [=] { std::copy_n(source, bytes, target); });
  if (!to_device && !from_device) return cudaStreamSynchronize(stream);
  if (pageable) ++current_gpu().synchronizations;  // CUDA may wait here, but does not promise to.
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t count, cudaStream_t stream) {
  auto* target = static_cast<std::byte*>(reach(data, static_cast<int64_t>(count), "cudaMemsetAsync"));
  current_gpu().scheduler.push(queue_of(stream), [=] { std::fill_n(target, count, static_cast<std::byte>(value)); });
  return cudaSuccess;
}

// Streams.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  expect(flags == cudaStreamNonBlocking, "streams that synchronise with the default stream are not emulated");
  count_new_handle(current_gpu());
  *stream = current_gpu().scheduler.create();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  current_gpu().scheduler.destroy(queue_of(stream));
  --current_gpu().live_handles;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Scheduler& scheduler = current_gpu().scheduler;
  ++current_gpu().synchronizations;
  scheduler.wait(scheduler.mark(queue_of(stream)));
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  expect(&event->gpu == &current_gpu(), "a stream waits for an event of a GPU that is not current");
  event->gpu.scheduler.push_wait(queue_of(stream), event->marker);
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  current_gpu().scheduler.push_host_function(queue_of(stream), [=] { function(argument); });
  return cudaSuccess;
}

// Events.

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  ++current_gpu().live_handles;
  *event = new CUevent_st{current_gpu(), {}};
  if ((flags & cudaEventDisableTiming) == 0)
    (*event)->passed = std::make_shared<std::chrono::steady_clock::time_point>();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  --gpu_of(event).live_handles;
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  expect(&event->gpu == &current_gpu(), "an event is recorded on a GPU other than the one it was made on");
  if (const auto passed = event->passed)
    event->gpu.scheduler.push_host_function(queue_of(stream), [passed] { *passed = std::chrono::steady_clock::now(); });
  event->marker = event->gpu.scheduler.mark(queue_of(stream));
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return gpu_of(event).scheduler.query(event->marker) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->passed || !end->passed) return refuse(cudaErrorInvalidResourceHandle);
  if (cudaEventQuery(start) != cudaSuccess || cudaEventQuery(end) != cudaSuccess) return refuse(cudaErrorNotReady);
  *milliseconds = std::chrono::duration<float, std::milli>(*end->passed - *start->passed).count();
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ++gpu_of(event).synchronizations;
  event->gpu.scheduler.wait(event->marker);
  return cudaSuccess;
}
