#pragma once

#include <string_view>

#include "io/file.h"

namespace fsdp::test {

/// Each fuzzer defines this. It may refuse its input by throwing Error. Any other exception is a finding.
void fuzz(std::string_view input);

/// A file in memory, which holds `contents` until the next call.
Path file_with(std::string_view contents);

/// Makes a finding of a broken promise.
void insist(bool condition, const char* promise);

}  // namespace fsdp::test
