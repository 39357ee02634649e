#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/work.h"

namespace fsdp {

class Stream;

/// A point in a stream's work. It is reached once, and carries any failure before it to those who wait.
/// The default event has been reached already.
class Event {
 public:
  /// What a device implements.
  class State {
   public:
    virtual ~State() = default;
    virtual bool ready() const = 0;
    virtual void wait() const = 0;
  };

  Event() = default;
  Event(std::shared_ptr<const State> state, const Stream& stream, uint64_t position);

  /// True once the stream has passed this point, with or without a failure.
  bool ready() const { return !state_ || state_->ready(); }

  /// Blocks the host until the event is reached, and throws the stream's failure if it had one.
  void wait() const {
    if (state_) state_->wait();
  }

  /// True if reaching this event means that `other` has been reached too.
  bool implies(const Event& other) const {
    return !other.state_ || (stream_ == other.stream_ && position_ >= other.position_);
  }

  const State* state() const { return state_.get(); }

 private:
  std::shared_ptr<const State> state_;
  std::shared_ptr<const void> stream_;
  uint64_t position_ = 0;
};

/// Adds `event` to a set that keeps only the latest event of each stream.
inline void add_latest(std::vector<Event>& events, const Event& event) {
  if (event.state() == nullptr) return;
  if (std::ranges::any_of(events, [&](const Event& other) { return other.implies(event); })) return;
  std::erase_if(events, [&](const Event& other) { return event.implies(other); });
  events.push_back(event);
}

/// The time at which a stream passes a point.
class Stamp {
 public:
  virtual ~Stamp() = default;
  /// Returns the time on the host's steady clock. Blocks until the stream has come that far.
  virtual int64_t nanoseconds() const = 0;
};

/// A queue of work that runs in order. Work on different streams is unordered unless one waits for the other's event.
/// One thread at a time may enqueue. Memory that queued work uses must stay valid until the stream has passed it.
class Stream {
 public:
  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  /// An event that follows everything enqueued so far.
  virtual Event record() = 0;
  /// Holds back later work until `event` is reached, and inherits its failure.
  virtual void wait(const Event& event) = 0;
  /// Runs `task` on the host, in order.
  virtual void call(std::function<void()> task) = 0;
  /// Copies between any two places that the stream's device can reach.
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  /// False if work runs before the call that enqueues it returns, so that nothing can overlap with it.
  virtual bool asynchronous() const { return true; }

  /// Readies the calling thread to enqueue work by other means, and returns the cudaStream_t. Null on the host.
  virtual void* native_handle() { return nullptr; }

  /// Notes when all that is enqueued so far will have been done.
  virtual std::unique_ptr<Stamp> stamp();
  /// A recording timeline calls this with the work that was just enqueued. A dry run's streams keep time by it.
  virtual void account(const Work& /*work*/) {}

  /// The name of the stream's row in a timeline. The stream keeps the pointer, so pass a string literal.
  const char* name() const { return name_; }
  void set_name(const char* name) { name_ = name; }

  /// Holds back later work until `other` has done all that it has now.
  void follow(Stream& other) { wait(other.record()); }
  /// Blocks the host until the stream is empty, and throws its failure if it had one.
  void synchronize() { record().wait(); }

 private:
  friend class Event;

  // Events outlive their stream, and a later stream may get its address. None can get this one's while they hold it.
  std::shared_ptr<const void> identity_ = std::make_shared<char>();
  const char* name_ = "compute";
};

/// Reads the host's steady clock, which all stamps refer to.
int64_t steady_nanoseconds();

inline Event::Event(std::shared_ptr<const State> state, const Stream& stream, uint64_t position)
    : state_(std::move(state)), stream_(stream.identity_), position_(position) {}

}  // namespace fsdp
