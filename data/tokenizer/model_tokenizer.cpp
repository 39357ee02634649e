#include "data/tokenizer/model_tokenizer.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "data/tokenizer/settings.h"
#include "fsdp/core/format.h"
#include "hub/tokenizer_files.h"
#include "io/hub_cache.h"
#include "io/text.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

using models::kAddedTokensFile;
using models::kGenerationFile;
using models::kSpecialTokensFile;
using models::kTokenizerFile;
using models::kTokenizerSettingsFile;

// A model that reads bytes ends its records with this, unless its files say otherwise. No text holds a zero byte.
constexpr int32_t kByteEndOfText = 0;

}  // namespace

ModelTokenizer::ModelTokenizer(const models::ModelSource& source, int64_t vocabulary, fsdp::Tokenizer::Warn warn)
    : folder_(source.folder),
      hub_name_(source.incomplete ? source.hub_name : ""),
      config_(source.config),
      vocabulary_(vocabulary),
      has_weights_(!source.weights.empty()),
      warn_(std::move(warn)),
      files_(source.tokenizer_files()) {}

ModelTokenizer::ModelTokenizer(std::map<std::string, std::string> files, Path folder)
    : folder_(std::move(folder)),
      config_(models::Config::parse(files.at(models::kConfigFile), models::kConfigFile)),
      vocabulary_(models::text_config(config_).count({"vocab_size"}, kMaxVocabulary)),
      has_weights_(true),
      files_(std::move(files)) {}

const Tokenizer& ModelTokenizer::tokenizer() {
  if (tokenizer_) return *tokenizer_;
  if (!files_.contains(kTokenizerFile)) {
    for (const char* name : {"tokenizer.model", "tekken.json"}) {
      require(!files_.contains(name),
              "{} has {} but no {}, which is the only form that is read. Copy the model to a FOLDER of your own if it "
              "is in the cache, and run in Python: "
              "transformers.AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER). That needs the packages "
              "sentencepiece and protobuf for a tokenizer.model",
              folder_.string(), name, kTokenizerFile);
    }
    // transformers fetches a model without its tokenizer unless it is asked for both.
    require(hub_name_.empty(), "the Hugging Face cache has no {} for {}. Download it with: {}", kTokenizerFile,
            hub_name_, download_command(hub_name_));
    for (const char* name : models::kOtherVocabularyFiles) {
      require(!files_.contains(name),
              "{} has {} but no {}. Load the tokenizer in transformers, and save it there with "
              "save_pretrained",
              folder_.string(), name, kTokenizerFile);
    }
    if (warn_ && has_weights_ && vocabulary_ > kByteTokens) {
      warn_(
          fmt::format("{} has no tokenizer, so text is read as bytes. If the model was trained with one, put its "
                      "{} there",
                      folder_.string(), kTokenizerFile));
    }
    files_[kTokenizerFile] = byte_tokenizer_json();
    files_[kTokenizerSettingsFile] = [&] {
      Json settings = read_object(kTokenizerSettingsFile);
      settings.update({{"tokenizer_class", "PreTrainedTokenizerFast"}, {"clean_up_tokenization_spaces", false}});
      return settings.dump(2) + "\n";
    }();
  }
  const Path path = folder_ / kTokenizerFile;
  const Json settings = read_object(kTokenizerSettingsFile);
  const Json declared = declared_tokens(settings, read_object(kSpecialTokensFile), read_object(kAddedTokensFile));
  try {
    TokenizerSpec spec = parse_tokenizer_json(text_of(kTokenizerFile), path.string());
    apply_settings(spec, settings, config_, (folder_ / kTokenizerSettingsFile).string());
    if (!maps_bytes_to_themselves(spec)) add_declared_tokens(spec, declared, path.string());
    tokenizer_ = std::make_shared<const Tokenizer>(std::move(spec), path.string());
  } catch (const Error& error) {
    fail("{}. If the file is sound, tokenize the data elsewhere and give a .bin file", error.what());
  }
  return *tokenizer_;
}

bool ModelTokenizer::amends_tokenizer_file() {
  const uint64_t key = tokenizer().key();  // This also supplies the file of a model that reads bytes.
  return key != derive_key(0, text_of(kTokenizerFile));
}

int32_t ModelTokenizer::end_of_text() {
  if (const std::vector<int32_t> stops = stop_tokens(); !stops.empty()) return stops.front();
  require(tokenizer().is_bytes(), "{} names no end-of-text token, which records need. Set eos_token in its {}",
          folder_.string(), kTokenizerSettingsFile);
  Json generation = read_object(kGenerationFile);
  generation["eos_token_id"] = kByteEndOfText;
  files_[kGenerationFile] = generation.dump(2) + "\n";
  return kByteEndOfText;
}

std::vector<int32_t> ModelTokenizer::stop_tokens() {
  std::vector<int32_t> stops = configured_stop_tokens();
  const auto names = special_tokens();
  if (const auto name = names.find("eos_token"); name != names.end()) {
    const std::optional<int32_t> added = tokenizer().find_added(name->second);
    const std::vector<int32_t> tokens = added ? std::vector{*added} : tokenizer().encode(name->second);
    require(tokens.size() == 1, "the eos_token of {} is {}, which is not one token. Correct it in {}", folder_.string(),
            quote(name->second), kTokenizerSettingsFile);
    stops.insert(stops.begin(), tokens.front());
  }
  return stops;
}

bool ModelTokenizer::stop_where_records_end() {
  std::vector<int32_t> stops = configured_stop_tokens();
  const size_t named = stops.size();
  const std::vector<int32_t> turn_ends = end_of_turn();
  if (named == 0 && turn_ends.empty()) return false;  // The model's maker has chosen that it never stops.
  std::vector<int32_t> ends = stop_tokens();
  ends.insert(ends.end(), turn_ends.begin(), turn_ends.end());
  for (const int32_t end : ends) {
    if (end < vocabulary_ && std::ranges::find(stops, end) == stops.end()) stops.push_back(end);
  }
  if (stops.size() == named) return false;
  Json generation = read_object(kGenerationFile);
  if (!files_.contains(kGenerationFile)) {
    // Once the file exists, transformers no longer takes these from config.json.
    for (const char* key : {"bos_token_id", "pad_token_id"}) {
      if (config_.has(key)) generation[key] = Json::parse(config_.json()).at(key);
    }
  }
  generation["eos_token_id"] = stops;
  generation.erase("_from_model_config");  // With this key, transformers may put config.json's values back.
  files_[kGenerationFile] = generation.dump(2) + "\n";
  return true;
}

std::string ModelTokenizer::text_of(const std::string& name) const {
  std::string text;
  decode_text(files_.at(name), folder_ / name, [&](std::string_view piece) { text += piece; });
  return text;
}

Json ModelTokenizer::read_object(const char* name) const {
  if (!files_.contains(name)) return Json::object();
  try {
    return parse_json_object(text_of(name), (folder_ / name).string());
  } catch (const Error& error) {
    fail("{}. Correct the file, or fetch it again", error.what());
  }
}

std::map<std::string, std::string> ModelTokenizer::special_tokens() const {
  return named_tokens(read_object(kTokenizerSettingsFile), read_object(kSpecialTokensFile));
}

/// Configs often keep their family's default, even where that lies outside a smaller vocabulary.
std::vector<int32_t> ModelTokenizer::configured_stop_tokens() const {
  Json ids = read_object(kGenerationFile).value("eos_token_id", Json());
  for (const models::Config& config : {config_, models::text_config(config_)}) {
    if (ids.is_null()) ids = Json::parse(config.json()).value("eos_token_id", Json());
  }
  std::vector<int32_t> stops;
  for (const Json& id : ids) {  // A number is a range of one.
    require(id.is_number_integer(), "{} has the eos_token_id {}. Make it a whole number, or a list of them",
            folder_.string(), id.dump());
    if (id >= 0 && id < vocabulary_) stops.push_back(id.get<int32_t>());
  }
  return stops;
}

}  // namespace fsdp::data
