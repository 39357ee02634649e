#pragma once

#include <memory>

#include "runtime/stream.h"

namespace fsdp {

/// Makes a stream that runs each task at once on the calling thread, so failures are thrown by the call itself.
std::unique_ptr<Stream> make_inline_stream();

/// Makes a stream that runs tasks on a thread of its own. After a task throws, the rest are skipped and every later
/// event carries the exception. The destructor waits for queued work.
std::unique_ptr<Stream> make_thread_stream();

}  // namespace fsdp
