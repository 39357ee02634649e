#include "runtime/cuda/cuda_stream.h"

#include <algorithm>

#include "runtime/cuda/check.h"
#include "runtime/cuda/nvtx.h"

namespace fsdp {
namespace {

class CudaEvent final : public Event::State {
 public:
  CudaEvent(std::shared_ptr<CudaContext> context, std::vector<Event> conditions)
      : context_(std::move(context)), handle_(context_->take_event()), conditions_(std::move(conditions)) {}
  ~CudaEvent() override { context_->give_back(handle_); }

  cudaEvent_t handle() const { return handle_; }
  const std::vector<Event>& conditions() const { return conditions_; }

  bool ready() const override {
    context_->activate();
    const cudaError_t status = cudaEventQuery(handle_);
    discard(status);
    return status != cudaErrorNotReady && std::ranges::all_of(conditions_, &Event::ready);
  }

  void wait() const override {
    const NvtxRange range("wait for the GPU");
    context_->activate();
    // The GPU comes first even if a condition has failed: the caller may free what the queued work uses.
    const cudaError_t status = cudaEventSynchronize(handle_);
    context_->throw_if_failed();
    check(status, "work on the GPU");
    for (const Event& condition : conditions_) condition.wait();
  }

 private:
  std::shared_ptr<CudaContext> context_;
  cudaEvent_t handle_;
  std::vector<Event> conditions_;
};

bool holds(const Event& condition) {
  if (!condition.ready()) return false;
  try {
    condition.wait();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

struct HostTask {
  CudaContext& context;  // The stream keeps it alive until its tasks have run.
  std::vector<Event> conditions;
  std::function<void()> body;
};

void CUDART_CB run_host_task(void* argument) {
  const std::unique_ptr<HostTask> task(static_cast<HostTask*>(argument));
  try {
    task->context.throw_if_failed();
    for (const Event& condition : task->conditions) condition.wait();
    task->body();
  } catch (...) {
    task->context.fail(std::current_exception());
  }
}

}  // namespace

CudaStream::CudaStream(std::shared_ptr<CudaContext> context, Priority priority)
    : context_(std::move(context)), owned_(true) {
  context_->activate();
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "cudaDeviceGetStreamPriorityRange");
  check(cudaStreamCreateWithPriority(&handle_, cudaStreamNonBlocking, priority == Priority::kHigh ? greatest : least),
        "cudaStreamCreateWithPriority");
}

CudaStream::CudaStream(std::shared_ptr<CudaContext> context, cudaStream_t borrowed)
    : context_(std::move(context)), handle_(borrowed), owned_(false) {}

CudaStream::~CudaStream() {
  discard(cudaSetDevice(context_->ordinal()));
  discard(cudaStreamSynchronize(handle_));
  if (owned_) discard(cudaStreamDestroy(handle_));
}

Event CudaStream::record() {
  context_->activate();
  auto event = std::make_shared<CudaEvent>(context_, conditions_);
  check(cudaEventRecord(event->handle(), handle_), "cudaEventRecord");
  return {std::move(event), *this, ++records_};
}

std::unique_ptr<Stamp> CudaStream::stamp() {
  context_->activate();
  return context_->clock().stamp(handle_);
}

void CudaStream::wait(const Event& event) {
  const auto* state = dynamic_cast<const CudaEvent*>(event.state());
  if (state == nullptr) return event.wait();
  context_->activate();
  check(cudaStreamWaitEvent(handle_, state->handle(), cudaEventWaitDefault), "cudaStreamWaitEvent");
  for (const Event& condition : state->conditions()) presume(condition);
}

void CudaStream::call(std::function<void()> task) {
  context_->activate();
  auto argument = std::make_unique<HostTask>(HostTask{*context_, conditions_, std::move(task)});
  check(cudaLaunchHostFunc(handle_, run_host_task, argument.get()), "cudaLaunchHostFunc");
  argument.release();  // NOLINT(bugprone-unused-return-value): run_host_task owns it now.
}

void CudaStream::copy(void* to, const void* from, int64_t bytes) {
  if (bytes == 0) return;
  context_->activate();
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle_), "cudaMemcpyAsync");
}

void CudaStream::presume(const Event& condition) {
  add_latest(conditions_, condition);
  std::erase_if(conditions_, holds);
}

}  // namespace fsdp
