#pragma once

#include <memory>

#include "data/chat/chat.h"
#include "data/chat/chat_template.h"
#include "data/sample.h"
#include "data/tokenizer/tokenizer.h"

namespace fsdp::data {

/// Turns chats into the tokens of transformers' apply_chat_template, and finds their targets. Threads may share it.
class ChatFormat {
 public:
  /// Throws if the template cannot be run, or ends answers with no token. `today` is the date that it may print.
  ChatFormat(const ChatTemplate& chat_template, const Tokenizer& tokenizer, const std::tm& today);

  /// The targets are what the model must generate in each of the assistant's turns, through the token that ends it.
  /// Throws if they cannot be found for certain, or if the template would leave out some of the chat.
  Sample encode_chat(const Chat& chat) const;

  /// Returns the tokens that end the assistant's turns and never occur within one. A model that reads bytes has none.
  std::vector<int32_t> end_of_turn() const;

  /// Returns the text of the template, and then that of the one for tools.
  std::string_view source() const { return source_; }

  /// Returns a hash of how it writes chats, which changes with the date if that may be printed.
  uint64_t key() const { return key_; }

 private:
  class Writer;

  const Tokenizer& tokenizer_;
  std::string source_;
  uint64_t key_;
  std::shared_ptr<const Writer> usual_, for_tools_;
};

}  // namespace fsdp::data
