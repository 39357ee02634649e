#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace fsdp::cli {

/// What takes the place of an option of TRL or of transformers' Trainer.
struct Counterpart {
  std::string_view option;  // The advice applies only to commands that have this option.
  std::string_view advice;  // If it is empty, `option` is simply the other name.
};

/// `name` has two dashes in front, and dashes between its words.
std::optional<Counterpart> find_counterpart(std::string_view name);

}  // namespace fsdp::cli
