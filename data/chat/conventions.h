#pragma once

#include "data/chat/conversation.h"
#include "data/tokenizer/tokenizer.h"

namespace fsdp::data {

/// How a template writes chats. No marker is known beforehand: all of this is seen in what it makes of small examples.
struct Conventions {
  Dialect dialect;
  /// Its generation prompt starts an assistant's turn as it starts the turns of a finished chat.
  bool has_prompt = false;
  /// Its generation blocks take in the headers of turns, which no model generates, so they are ignored.
  bool blocks_hold_headers = false;
  /// Any of these ends an assistant's turn. Each is one token, except for a model that reads bytes.
  std::vector<std::string> turn_ends;
  /// These are the turn_ends that never occur within a turn, so that generation can stop at them.
  std::vector<std::string> stops;
  /// The turn_ends are what starts the next message, so a chat's last turn has none.
  bool next_role_ends_turn = false;
};

/// `variables` are a chat's own, without its tools and documents. Throws if the template does not write messages, or
/// ends an answer with no token at which generation could stop.
Conventions learn_conventions(const ChatRenderer& renderer, const OrderedJson& variables, const Tokenizer& tokenizer,
                              std::string_view eos_token);

}  // namespace fsdp::data
