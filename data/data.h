#pragma once

#include <ctime>
#include <variant>

#include "data/data_format.h"
#include "data/records.h"
#include "data/token_cache.h"
#include "data/token_stream.h"
#include "data/tokenizer/model_tokenizer.h"

namespace fsdp::data {

/// Preferences, as the records of each chosen answer and of its rejected one in turn. Both begin with the prompt.
struct Pairs {
  const std::string& name() const { return answers.name(); }

  Records answers;
};

using Data = std::variant<TokenStream, Records, Pairs>;

/// Returns the records, or the answers of the pairs, or null for a stream.
const Records* records_of(const Data& data);

struct DataOptions {
  std::optional<Format> format;  // If it is not given, each file's contents decide.
  std::tm today{};               // Chat templates print this date, which is the same on every rank.
  CacheOptions cache;
  Columns columns;
};

struct OpenedData {
  Data data;
  std::string identity;  // Sizes and hashes of the bytes that were read. Only rank 0 has it.
  std::string formats;   // How the files were read, in the words of --format.
  /// If release 0.1.0 may have read a file otherwise, this says how, for a run of that release that is resumed.
  std::optional<std::string> correction;
};

/// Reads files of tokens, text or records, end to end in the order given, and logs how each was read. Collective.
OpenedData open_data(std::span<const std::string> paths, ModelTokenizer& model, Communicator& ranks,
                     const DataOptions& options);

/// Returns what is left for training, and the `fraction` that is held out: the end of a stream, whose neighbouring
/// samples are too alike to be parted, or records that `seed` chooses. Without a seed they are the last ones.
std::pair<Data, Data> hold_out(const Data& data, double fraction, std::optional<uint64_t> seed);

}  // namespace fsdp::data
