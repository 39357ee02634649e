#pragma once

#include "data/chat/conventions.h"

namespace fsdp::data {

/// What the model generates for one of the assistant's messages.
struct Turn {
  size_t message;
  Extent text;
};

/// Returns the assistant's turns in the transcript of the whole conversation, in order. A turn starts where the
/// generation prompt for the messages before it ends, or where the transcript departs from that prompt, or else where
/// the template's generation block starts. It runs through the first token after its data that ends turns. Throws if
/// a turn cannot be placed for certain.
std::vector<Turn> find_turns(Conversation& conversation, const Transcript& transcript, const Conventions& conventions);

/// Throws if the template has left out any of the conversation, other than what it writes of a last turn and drops from
/// earlier ones, as reasoning usually is. Returns the messages that have lost words in that way.
std::set<size_t> refuse_omissions(Conversation& conversation, const Transcript& transcript);

}  // namespace fsdp::data
