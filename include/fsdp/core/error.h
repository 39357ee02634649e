#pragma once

#include <stdexcept>

namespace fsdp {

/// What the library throws. The message names the cause and, where there is one, the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A pool reached its limit, or the device ran out. The message lists what holds the memory.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// Training cannot go on. Every rank throws this at the same point, and the job stays usable, as for a last save.
class Diverged : public Error {
 public:
  using Error::Error;
};

/// Another rank failed first. The message repeats that rank's, so an application need not print it again.
class PeerError : public Error {
 public:
  using Error::Error;
};

}  // namespace fsdp
