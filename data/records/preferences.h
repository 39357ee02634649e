// Records with a chosen and a rejected answer to one prompt, as DPO learns from.
#pragma once

#include "data/records/fields.h"
#include "data/records/record_reader.h"

namespace fsdp::data {

inline constexpr std::string_view kChosenAlone =
    "To learn the chosen answers alone, add --columns prompt=NAME,completion=chosen, or messages=chosen if they are "
    "whole chats, or text=chosen if they are whole texts";

/// Returns whether a record is such a pair. It is not if --columns names something else to learn.
bool is_preference(const Fields& record);

/// Reads the pair as two records, of which the result is the chosen one. The arguments are read_record's.
RecordContents read_preference(const OrderedJson& record, const Columns& columns, std::string_view chat_template);

}  // namespace fsdp::data
