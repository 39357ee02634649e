#include "trainer/model_files.h"

#include <algorithm>

#include "data/tokenizer/model_tokenizer.h"
#include "runtime/check.h"
#include "runtime/format.h"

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

void write_model_files(const Path& folder, const ModelFiles& files, DType dtype) {
  for (const auto& [name, contents] : files) {
    const Path path = name;
    require(path.is_relative() && path.has_filename() && std::find(path.begin(), path.end(), "..") == path.end(),
            "{} is not the name of a file within a model's folder", quote(name));
    make_folder((folder / path).parent_path());
    write_file(folder / path, name == models::kConfigFile ? models::with_dtype(contents, dtype) : contents);
  }
}

}  // namespace fsdp::trainer
