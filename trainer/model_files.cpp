#include "trainer/model_files.h"

#include "data/tokenizer/model_tokenizer.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::trainer {

ModelFiles with_stop_tokens(const ModelFiles& files) {
  if (!files.contains(models::kConfigFile) || !files.contains("tokenizer.json")) return files;
  try {
    data::ModelTokenizer text(files);
    return text.stop_where_records_end() ? text.files() : files;
  } catch (const Error&) {
    return files;  // A run on token files carries a tokenizer that it could not read, and that has ended no record.
  }
}

}  // namespace fsdp::trainer
