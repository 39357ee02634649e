// The files that go from a model into its exports, though fsdp itself has no use for them.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "fsdp/models/model.h"
#include "io/file.h"

namespace fsdp::models {

inline constexpr const char* kCardFile = "README.md";
/// The trainer records its run here.
inline constexpr const char* kTrainingFile = "training_settings.json";
/// A multimodal model's processor may have its own copy of the chat template.
inline constexpr const char* kProcessorTemplateFile = "chat_template.json";
inline constexpr std::array kProcessorFiles{"preprocessor_config.json", "processor_config.json",
                                            "video_preprocessor_config.json", kProcessorTemplateFile};
inline constexpr int64_t kMaxKeptFileBytes = int64_t{16} << 20;

/// Whether this is the name of a licence, a notice or a use policy.
bool is_licence_file(const std::string& name);
/// Whether it is that, or one of the names above. Such a file changes no result, so it is no part of a run's identity.
bool is_kept_file(const std::string& name);

/// Reads all such files of a folder, as they are.
ModelFiles read_kept_files(const Path& folder);

/// Returns a model card for what is made from a model with `base_card`, which may be empty. Its front matter has the
/// base's licence, and `hub_name` as the base model.
std::string make_card(std::string_view base_card, const std::string& hub_name);
/// Whether make_card wrote this.
bool is_own_card(std::string_view card);

}  // namespace fsdp::models
