#include "runtime/host_stream.h"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>

namespace fsdp {
namespace {

class HostStream : public Stream {
 public:
  void wait(const Event& event) final {
    if (event.state() != nullptr) call([event] { event.wait(); });
  }

  void copy(void* to, const void* from, int64_t bytes) final {
    if (bytes > 0) call([=] { std::memcpy(to, from, bytes); });
  }
};

class InlineStream final : public HostStream {
 public:
  Event record() override { return {}; }
  void call(std::function<void()> task) override { task(); }
  bool asynchronous() const override { return false; }
};

/// How far a thread stream has come. Its events share this, so they may outlive the stream.
struct Progress {
  std::mutex mutex;
  std::condition_variable advanced;
  uint64_t finished = 0;
  std::exception_ptr failure;
  uint64_t failed_at = 0;
};

class ThreadEvent final : public Event::State {
 public:
  ThreadEvent(std::shared_ptr<Progress> progress, uint64_t position)
      : progress_(std::move(progress)), position_(position) {}

  bool ready() const override {
    const std::scoped_lock lock(progress_->mutex);
    return progress_->finished >= position_;
  }

  void wait() const override {
    std::unique_lock lock(progress_->mutex);
    progress_->advanced.wait(lock, [&] { return progress_->finished >= position_; });
    if (progress_->failure && progress_->failed_at <= position_) std::rethrow_exception(progress_->failure);
  }

 private:
  std::shared_ptr<Progress> progress_;
  uint64_t position_;
};

class ThreadStream final : public HostStream {
 public:
  ~ThreadStream() override {
    push(nullptr);
    worker_.join();
  }

  Event record() override { return {std::make_shared<ThreadEvent>(progress_, enqueued_), *this, enqueued_}; }

  void call(std::function<void()> task) override {
    ++enqueued_;
    push(std::move(task));
  }

 private:
  /// An empty task ends the worker.
  void push(std::function<void()> task) {
    {
      const std::scoped_lock lock(mutex_);
      tasks_.push_back(std::move(task));
    }
    has_task_.notify_one();
  }

  std::function<void()> pop() {
    std::unique_lock lock(mutex_);
    has_task_.wait(lock, [&] { return !tasks_.empty(); });
    auto task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  void work() {
    while (auto task = pop()) {
      std::exception_ptr failure;
      try {
        if (!progress_->failure) task();  // Only this thread writes the failure.
      } catch (...) {
        failure = std::current_exception();
      }
      task = nullptr;  // What the task captured is gone before anyone sees it finished.
      {
        const std::scoped_lock lock(progress_->mutex);
        ++progress_->finished;
        if (failure) {
          progress_->failure = std::move(failure);
          progress_->failed_at = progress_->finished;
        }
      }
      progress_->advanced.notify_all();
    }
  }

  std::shared_ptr<Progress> progress_ = std::make_shared<Progress>();
  uint64_t enqueued_ = 0;
  std::mutex mutex_;
  std::condition_variable has_task_;
  std::deque<std::function<void()>> tasks_;
  std::thread worker_{[this] { work(); }};
};

}  // namespace

std::unique_ptr<Stream> make_inline_stream() { return std::make_unique<InlineStream>(); }

std::unique_ptr<Stream> make_thread_stream() { return std::make_unique<ThreadStream>(); }

}  // namespace fsdp
