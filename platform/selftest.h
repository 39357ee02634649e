// Checks that a machine computes what the CPU does, before anyone trains on it.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "fsdp/core/selftest.h"

namespace fsdp {

class Backend;
class Communicator;

struct SelftestSettings {
  int64_t rows = 512;  // It sets the size of every check.
  int repeats = 10;    // An operation is timed over this many runs.
  int threads = 1;     // The CPU computes the reference on this many threads.
};

/// Compares each kernel, and with two ranks or more each collective, with the CPU's in fp32, and times it. `report`
/// hears of each result as soon as it is known. Every rank must call this.
std::vector<SelftestResult> run_selftest(Backend& backend, Communicator& ranks, const SelftestSettings& settings,
                                         const std::function<void(const SelftestResult&)>& report = {});

}  // namespace fsdp
