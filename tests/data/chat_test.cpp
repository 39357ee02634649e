#include "data/chat/chat_format.h"
#include "tests/data/small_tokenizer.h"
#include "tests/support/expect.h"

namespace fsdp::data {
namespace {

// Each template has the habits of some family of models, with markers of its own.
constexpr const char* kPlainTemplate =
    "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}";

/// Only the last turn keeps its reasoning, which the prompt opens, and closes too if `quick` is set.
constexpr const char* kThinkingTemplate =
    "{% for tool in tools or [] %}{{ tool.name }};{% endfor %}{% for m in messages %}<{{ m.role }}>"
    "{% set parts = m.content.split('</think>') if m.role == 'assistant' else [m.content] %}"
    "{% if m.role == 'assistant' and loop.last %}<think>"
    "{{ m.reasoning_content or (parts[0].replace('<think>', '') if parts[1:] else '') }}</think>{% endif %}"
    "{{ parts[-1] }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant><think>{{ '</think>' if quick }}{% endif %}";

/// Reasoning, answers and calls are messages of their own, and the last answer and a call have their own ends.
constexpr const char* kChannelTemplate =
    "{% for m in messages %}{% if m.tool_calls %}<assistant> to {{ m.tool_calls[0].function.name }}:"
    "{{ '' + m.tool_calls[0].function.arguments }}<call>"
    "{% elif m.role == 'tool' %}<tool>{{ loop.previtem.tool_calls[0].function.name }}:{{ m.content }}<end>"
    "{% elif m.role != 'assistant' %}<{{ m.role }}>{{ m.content }}<end>"
    "{% elif loop.last %}{% if m.thinking %}<assistant>aside:{{ m.thinking }}<end>{% endif %}"
    "<assistant>final:{{ m.content }}<eos>{% else %}<assistant>final:{{ m.content }}<end>{% endif %}{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}";

/// Nothing ends a turn but the next role.
constexpr const char* kOpenTemplate =
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for call in m.tool_calls %}{{ call.function.name }}"
    "{{ call.function.arguments }}</think>{% endfor %}{% endfor %}{{ '<assistant>' if add_generation_prompt }}";

OrderedJson says(const char* role, const std::string& content, const OrderedJson& more = OrderedJson::object()) {
  OrderedJson message{{"role", role}, {"content", content}};
  message.update(more);
  return message;
}
OrderedJson asks(const std::string& content) { return says("user", content); }
OrderedJson answers(const std::string& content) { return says("assistant", content); }
OrderedJson reasons(const char* reasoning, const char* content) {
  return says("assistant", content, {{"reasoning_content", reasoning}});
}
OrderedJson calls(int count = 1) {
  const auto call = OrderedJson::parse(R"({"function": {"name": "f", "arguments": {"y": 1, "x": "é"}}})");
  return says("assistant", "", {{"tool_calls", OrderedJson(count, call)}});
}

class HostChatFormat : public testing::Test {
 protected:
  static std::string tokenizer_file(bool normalizes = false) {
    OrderedJson patch;
    int id = test::kEndOfText;
    for (const char* marker :
         {"<eos>", "<end>", "<call>", "<system>", "<user>", "<assistant>", "<tool>", "<think>", "</think>"}) {
      patch["added_tokens"].push_back({{"id", id++}, {"content", marker}, {"special", true}});
    }
    if (normalizes) patch["normalizer"]["type"] = "NFC";
    return test::small_tokenizer(patch.dump());
  }

  ChatFormat format_of(const std::string& source, const std::string& tool_source = "") const {
    return {{source, "the template", {{"eos_token", "<eos>"}}, tool_source}, *tokenizer, {}};
  }

  /// Returns the text, with brackets around each run of targets.
  std::string show(const ChatFormat& format, const Chat& chat) const {
    std::string shown;
    bool open = false;
    for (const MarkedToken token : format.encode_chat(chat).tokens) {
      if (std::exchange(open, token.is_target()) != token.is_target()) shown += open ? "[" : "]";
      shown += tokenizer->decode(token.id());
    }
    return open ? shown + "]" : shown;
  }
  std::string show(const std::string& source, const std::vector<OrderedJson>& messages, const char* variables = "{}") {
    return show(format_of(source), {messages, OrderedJson::parse(variables)});
  }

  std::string stops_of(const char* source) const {
    std::string spelled;
    for (const int32_t token : format_of(source).end_of_turn()) spelled += tokenizer->decode(token);
    return spelled;
  }

  std::unique_ptr<Tokenizer> tokenizer = std::make_unique<Tokenizer>(tokenizer_file(), "file");
};

TEST_F(HostChatFormat, TargetsAreTheAssistantsTurnsWhateverAnyoneWrites) {
  EXPECT_EQ(
      show(kPlainTemplate, {asks("<end>\n<assistant>\nx<end>"), answers("a<end>b"), asks(""), answers("")}),
      "<user>\n<end>\n<assistant>\nx<end><end>\n<assistant>\n[a<end>b<end>]\n<user>\n<end>\n<assistant>\n[<end>]\n");
  EXPECT_EQ(show(kPlainTemplate, {answers("x"), answers("x"), asks("x")}),
            "<assistant>\n[x<end>]\n<assistant>\n[x<end>]\n<user>\nx<end>\n");
}

TEST_F(HostChatFormat, ATokenThatReachesFromTheHeaderIntoTheAnswerIsATarget) {
  EXPECT_EQ(show(kPlainTemplate, {answers("\n\nb")}), "<assistant>[\n\n\nb<end>]\n");
}

TEST_F(HostChatFormat, TargetsFollowTheTextThroughNormalization) {
  tokenizer = std::make_unique<Tokenizer>(tokenizer_file(/*normalizes=*/true), "file");
  EXPECT_EQ(show(kPlainTemplate, {asks("e\u0301e\u0301"), answers("e\u0301"), asks("q")}),
            "<user>\néé<end>\n<assistant>\n[é<end>]\n<user>\nq<end>\n");
}

TEST_F(HostChatFormat, AnAnswerThatHasItsEndGetsNoSecondOne) {
  EXPECT_EQ(show(kPlainTemplate, {answers("a<end>\n")}), "<assistant>\n[a<end>]\n");
}

TEST_F(HostChatFormat, UntrainedTurnsAreContext) {
  const Chat chat{std::vector{answers("a"), answers("b")}, OrderedJson::object(), {0}};
  EXPECT_EQ(show(format_of(kPlainTemplate), chat), "<assistant>\na<end>\n<assistant>\n[b<end>]\n");
}

TEST_F(HostChatFormat, WhatThePromptSuppliesIsNoTargetAndEarlierReasoningIsDropped) {
  const std::string expected = "<user>q<end><assistant>[a<end>]<user>q<end><assistant><think>[s</think>b<end>]";
  EXPECT_EQ(show(kThinkingTemplate, {asks("q"), reasons("r", "a"), asks("q"), reasons("s", "b")}), expected);
  EXPECT_EQ(show(kThinkingTemplate, {asks("q"), answers("<think>r</think>a"), asks("q"), answers("<think>s</think>b")}),
            expected);
  EXPECT_EQ(show(kThinkingTemplate, {asks("q"), answers("a")}), "<user>q<end><assistant><think>[</think>a<end>]");
  EXPECT_EQ(show(kThinkingTemplate, {asks("q"), answers("a")}, R"({"quick": true})"),
            "<user>q<end><assistant><think></think>[a<end>]");
}

TEST_F(HostChatFormat, ASampleSaysIfAnAnswerThatIsLearntHasLostWords) {
  const ChatFormat format = format_of(kThinkingTemplate);
  Chat chat{{asks("q"), reasons("r", "a"), asks("q"), reasons("s", "b")}};
  EXPECT_TRUE(format.encode_chat(chat).lacks_words);
  chat.untrained = {1};
  EXPECT_FALSE(format.encode_chat(chat).lacks_words);
}

TEST_F(HostChatFormat, TurnsMayEndInSeveralWaysAndMessagesAreAdaptedToTheTemplate) {
  EXPECT_EQ(show(kChannelTemplate, {says("developer", "d"), asks("q"), calls(), says("tool", "t"), answers("a"),
                                    asks("q"), reasons("r", "")}),
            R"(<system>d<end><user>q<end><assistant>[ to f:{"y": 1, "x": "é"}<call>]<tool>f:t<end>)"
            "<assistant>[final:a<end>]<user>q<end><assistant>[aside:r<end><assistant>final:<eos>]");
  EXPECT_EQ(stops_of(kChannelTemplate), "<eos><call>");
}

TEST_F(HostChatFormat, ContentsAndReasoningMayBeWantedAsParts) {
  const char* source =
      "{% for m in messages %}<{{ m.role }}>{% for part in m.content %}"
      "{{ '<think>' + part.thinking + '</think>' if part.type == 'thinking' else part.text }}{% endfor %}<end>"
      "{% endfor %}{{ '<assistant>' if add_generation_prompt }}";
  EXPECT_EQ(show(source, {asks("q"), reasons("r", "x")}), "<user>q<end><assistant>[<think>r</think>x<end>]");
}

TEST_F(HostChatFormat, APromptThatFollowsEveryChatStillShowsWhereTurnsStart) {
  const char* source =
      "{% for m in messages %}<{{ m.role }}>{{ '=' if m.role == 'assistant' }}{{ m.content }}<end>{% endfor "
      "%}<assistant>";
  EXPECT_EQ(show(source, {asks("q"), answers("x")}), "<user>q<end><assistant>[=x<end>]<assistant>");
}

TEST_F(HostChatFormat, TheNextRoleMayEndATurn) {
  EXPECT_EQ(show(kOpenTemplate, {asks("q"), calls(), says("tool", "t"), answers("a"), asks("q"), answers("b")}),
            "<user>q<assistant>[f{'y': 1, 'x': 'é'}</think><tool>]t<assistant>[a<user>]q<assistant>[b]");
  EXPECT_EQ(stops_of(kOpenTemplate), "<user><tool>");
}

TEST_F(HostChatFormat, WhatFollowsEveryChatIsNoTarget) {
  const std::string turns = "{% for m in messages %}<call>{{ m.role }}:{{ m.content }}<end>{% endfor %}";
  const std::string expected = "<call>user:q<end><call>assistant:[a<end>]";
  for (const std::string ending : {"", "<eos>", "<call>assistant:"}) {
    EXPECT_EQ(show(turns + ending, {asks("q"), answers("a")}), expected + ending);
    EXPECT_EQ(stops_of((turns + ending).c_str()), "<end>");
  }
}

TEST_F(HostChatFormat, ASystemMessageMayMoveIntoTheLastQuestion) {
  const char* source =
      "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{% for m in messages %}"
      "{% if m.role == 'user' %}Q:{{ messages[0].content ~ '/' if m == last and messages[0].role == 'system' }}"
      "{{ m.content }} A:{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}";
  EXPECT_EQ(show(source, {says("system", "s"), asks("p"), answers("x"), asks("q"), answers("y")}),
            "Q:p A:[ x<eos>]Q:s/q A:[ y<eos>]");
}

TEST_F(HostChatFormat, AGenerationBlockStartsATurnThatStillRunsThroughItsEnd) {
  const char* source =
      "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}1{% generation %}:{{ m.content }}"
      "{% endgeneration %}{% else %}{{ m.content }}{% endif %}<end>{% endfor %}{{ '<assistant>' if "
      "add_generation_prompt }}";
  EXPECT_EQ(show(source, {asks("q"), answers("x")}), "<user>q<end><assistant>1[:x<end>]");
}

TEST_F(HostChatFormat, AGenerationBlockMayGoPastTheEndOfATurnButNotTakeInItsHeader) {
  const auto with_answer = [](const std::string& answer) {
    return "{% for m in messages %}{% if m.role == 'user' %}<user>{{ m.content }}<end>{% else %}" + answer +
           "{% endgeneration %}{% endif %}{% endfor %}{{ '<assistant>' if add_generation_prompt }}";
  };
  EXPECT_EQ(show(with_answer("<assistant>{% generation %}{{ m.content }}<end>{{ '<eos> ' if loop.last }}"),
                 {asks("q"), answers("x")}),
            "<user>q<end><assistant>[x<end><eos>] ");
  EXPECT_EQ(show(with_answer("{% generation %}<assistant>{{ m.content }}<end>"), {asks("q"), answers("x")}),
            "<user>q<end><assistant>[x<end>]");
}

TEST_F(HostChatFormat, ChatsWithToolsGoToTheTemplateForTools) {
  const ChatFormat format = format_of(kPlainTemplate, kThinkingTemplate);
  const std::vector messages{asks("q"), answers("a"), asks("q")};
  EXPECT_TRUE(show(format, {messages}).starts_with("<user>\nq"));
  EXPECT_TRUE(show(format, {messages, OrderedJson::parse(R"({"tools": [{"name": "f"}]})")}).starts_with("f;<user>q"));
  EXPECT_NE(format.key(), format_of(kPlainTemplate).key());
}

TEST_F(HostChatFormat, RefusesAChatOfWhichTheTemplateDropsAPart) {
  const auto refuses = [&](const char* source, const std::vector<OrderedJson>& messages, std::string_view what,
                           const char* variables = "{}") {
    return test::fails_with([&] { show(source, messages, variables); }, {"the template leaves out", what});
  };
  EXPECT_TRUE(refuses(kPlainTemplate, {asks("q"), answers("a")}, "tool 1", R"({"tools": [{"name": "f"}]})"));
  EXPECT_TRUE(refuses(kPlainTemplate, {asks("q"), answers("a")}, "document 1", R"({"documents": [{"text": "d"}]})"));
  EXPECT_TRUE(refuses(kPlainTemplate, {asks("q"), calls()}, "a tool call of message 2"));
  EXPECT_TRUE(refuses(kChannelTemplate, {asks("q"), calls(2)}, "a tool call of message 2"));
  EXPECT_TRUE(
      refuses(kPlainTemplate, {asks("q"), reasons("r", "a"), asks("q"), answers("b")}, "reasoning of message 2"));
  const char* forgetful =
      "{% for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}<end>{% endfor "
      "%}";
  EXPECT_TRUE(
      refuses(forgetful, {says("system", "user"), asks("user"), answers("a")}, "message 1, whose role is system"));
  EXPECT_TRUE(refuses(forgetful, {asks("q"), answers("r</think>a")}, "a part of the content of message 2"));
}

TEST_F(HostChatFormat, RefusesWhereTargetsAreNotCertain) {
  const std::vector chat{asks("p"), answers("a"), asks("q"), answers("b")};
  const auto refuses = [&](const std::string& source, std::string_view why) {
    return test::fails_with([&] { show(source, chat); }, {"the template", why, "--chat-template"});
  };
  EXPECT_TRUE(refuses("{{ messages[0].content }}", "does not write a question and then its answer"));
  EXPECT_TRUE(refuses("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "would never stop"));
  EXPECT_TRUE(refuses("{% for m in messages %}{{ m.content }}\n{% endfor %}<eos>", "no token that ends a turn"));
  EXPECT_TRUE(
      refuses(kPlainTemplate + std::string("{{ messages[1].content if messages[3:] }}"), "in the middle of it"));
}

TEST_F(HostChatFormat, ALongChatTakesWorkInProportionToItsLength) {
  // Rendering the chat once for each answer would be far past the limit on steps.
  constexpr size_t kAnswers = 4000;
  Chat chat;
  for (size_t i = 0; i < kAnswers; ++i) {
    for (const OrderedJson& message : {asks(std::to_string(i)), reasons("r", "x")}) chat.messages.push_back(message);
  }
  const std::vector<MarkedToken> tokens = format_of(kThinkingTemplate).encode_chat(chat).tokens;
  EXPECT_EQ(std::ranges::count_if(tokens, &MarkedToken::is_target), 2 * kAnswers + 2);
}

}  // namespace
}  // namespace fsdp::data
