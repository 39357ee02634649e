#pragma once

#include "data/records/fields.h"
#include "data/sample.h"

namespace fsdp::data {

/// These say which of a record's "input_ids" are targets. A token is one if none of them says otherwise.
inline constexpr Keys kTargetKeys{"labels", "completion_mask", "assistant_masks"};

/// Reads a record that is tokenized already, by Hugging Face's conventions: labels are not shifted, and are -100 where
/// a token is no target. The padding that an "attention_mask" marks is dropped, and nothing is added.
Sample read_tokens(Fields& record);

}  // namespace fsdp::data
