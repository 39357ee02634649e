// Opens text files on all the ranks of a job.
#pragma once

#include "data/data.h"
#include "fsdp/data.h"
#include "sharding/job_state.h"

namespace fsdp::data {

/// Returns rank 0's date, as the others may be in another zone or past midnight. SOURCE_DATE_EPOCH fixes it.
std::tm agree_on_date(Communicator& host);

/// Tokenizes files, folders and globs if the cache lacks them. Chat templates print `today`. Collective.
OpenedData tokenize_files(const JobState& job, const std::vector<Path>& files, ModelTokenizer& tokenizer,
                          std::optional<Format> format, const Columns& columns, const std::tm& today);

}  // namespace fsdp::data
