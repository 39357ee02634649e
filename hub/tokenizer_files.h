// The files that a Hugging Face folder has for its tokenizer.
#pragma once

#include <array>
#include <cstdint>

namespace fsdp::models {

inline constexpr int64_t kMaxConfigBytes = int64_t{16} << 20;
inline constexpr int64_t kMaxTokenizerFileBytes = int64_t{256} << 20;

inline constexpr const char* kTokenizerFile = "tokenizer.json";
inline constexpr const char* kTokenizerSettingsFile = "tokenizer_config.json";
inline constexpr const char* kSpecialTokensFile = "special_tokens_map.json";
inline constexpr const char* kAddedTokensFile = "added_tokens.json";
inline constexpr const char* kChatTemplateFile = "chat_template.jinja";
inline constexpr const char* kMoreTemplatesFolder = "additional_chat_templates";
inline constexpr const char* kGenerationFile = "generation_config.json";
/// These hold a vocabulary in other forms. They are never parsed, but go into an export.
inline constexpr std::array kOtherVocabularyFiles{"vocab.json",      "merges.txt",   "vocab.txt",
                                                  "tokenizer.model", "spiece.model", "tekken.json"};

}  // namespace fsdp::models
