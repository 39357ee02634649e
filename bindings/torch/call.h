#pragma once

#include <span>

#include "model.h"

namespace fsdp::libtorch::detail {

/// Returns the unit of the innermost call that this thread is in, or null.
Unit* current_unit();

/// Gathers the units, all of one model, whose parameters an operation is about to use. They stay gathered until an
/// operation of the same call needs others. Returns false if this thread is in no call of that model.
bool gather_on_use(std::span<Unit* const> units);

}  // namespace fsdp::libtorch::detail
