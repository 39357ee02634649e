// The keys with which other trainers mark a record or a turn as one to learn otherwise than usual, or not at all.
#pragma once

#include <optional>

#include "data/records/fields.h"

namespace fsdp::data {

/// Returns whether the record or turn is to be learnt, if it says. Weights other than 0 and 1 are refused.
std::optional<bool> take_trained(Fields& fields);

/// Refuses masks beside words, since they count the tokens or characters of some other rendering.
void refuse_masks(const Fields& fields);

/// Refuses a label that marks a bad example, and images and sounds. Beside a plain text, a label is usually its class
/// and an image its source, but beside an answer they change its meaning.
void refuse_beside_answer(const Fields& fields);

}  // namespace fsdp::data
