#include "data/chat/chat_format.h"
#include "tests/data/small_tokenizer.h"
#include "tests/support/expect.h"

namespace fsdp::data {
namespace {

using jinja::Value;

constexpr const char* kChatMl =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}";

std::string render(std::string_view source) {
  const jinja::List list{Value(std::string("a")), Value(std::string(" é\u3000"))};
  return jinja::Template(source).render({{"list", Value(list)}, {"dict", Value(jinja::Dict{{"k", Value(true)}})}},
                                        {.tm_mday = 3, .tm_mon = 1, .tm_year = 125});
}

TEST(HostJinja, TrimsWhiteSpaceAsTransformersSetsIt) {
  EXPECT_EQ(render("a\n  {% if true %}\n b\n  {% endif %}\n {{ 1 }}\n\n"), "a\n b\n 1\n");
  EXPECT_EQ(render("a \n{%- if true -%} \n b {#- c #}\n {%+ endif +%}\n{ }"), "ab \n{ }");
}

TEST(HostJinja, FollowsItsPrecedenceAndScopes) {
  EXPECT_EQ(render("{{ '<' + list[-1] | trim + '>' }}{{ list[1] | length }}{{ -7 % 3 ~ none }}"), "<é>32None");
  EXPECT_EQ(render("{{ not x is none }} {{ 'k' in dict and 'b' not in list }} {{ '' or dict.z or 5 }}"), "True True 5");
  EXPECT_EQ(render("{% set x = 1 %}{% for y in list %}{{ x }}{% set x = 2 %}{{ x if loop.last }}{% endfor %}{{ x }}"),
            "1121");
  EXPECT_EQ(render("{{ list[1:] | length }}{{ list[5:1] | length }} {{ strftime_now('%d %b %Y') }}"), "10 03 Feb 2025");
  EXPECT_EQ(render("{% if tools %}{{ tools | tojson(indent=4) }}{% elif 1 > 2 %}a{% else %}b{% endif %}"), "b");
}

TEST(HostJinja, RefusesByNameWhatItLacksAndWhatIsTooLarge) {
  const auto repeat = [](std::string_view text, int count) {
    std::string all;
    for (int i = 0; i < count; ++i) all += text;
    return all;
  };
  const std::vector<std::pair<std::string, std::string_view>> cases{
      {"{% macro a() %}", "'macro'"},
      {"{% set space.count = 1 %}", "{% set space ."},
      {"{{ list | tojson }}", "'tojson'"},
      {"{{ namespace(a=1) }}", "'namespace'"},
      {"{{ list[0].split('a') }}", "'split'"},
      {"{{ list }}", "printing a list"},
      {"{{ 2 * 3 }}", "'* 3"},
      {"{{ 1 < 2 < 3 }}", "'<'"},
      {"{{ 'a' + nothing }}", "string + undefined"},
      {"{% for a in list %}{{ loop.previtem }}{% endfor %}", "loop.previtem"},
      {"{{ raise_exception('roles must alternate') }}", "roles must alternate"},
      {"{% if true %}", "not closed"},
      {"{{ 'a", "not closed"},
      {"{{ " + repeat("(", 100) + " }}", "deeper"},
      {repeat("{% if 1 %}", 100), "deeper"},
      {"{{ 1" + repeat("+1", 1000) + " }}", "parts"},
      {"{% set a = 'abcd' %}" + repeat("{% set a = a + a %}", 30), "32.0 MiB"},
      {"{% set a = 1 %}" + repeat("{% set a = a + a %}", 70), "too large"},
      {repeat(" ", 70'000), "64.0 KiB"}};
  for (const auto& each : cases) EXPECT_TRUE(test::fails_with([&] { render(each.first); }, {each.second}));
}

/// The text, with brackets around each run of targets.
std::string show(const char* source, const std::vector<Message>& chat, std::string_view patch = "{}") {
  const Tokenizer tokenizer(test::small_tokenizer(patch), "file");
  std::string shown;
  bool open = false;
  for (const MarkedToken token : ChatFormat({source, "the template"}, tokenizer, {}).encode(chat).tokens) {
    if (std::exchange(open, token.is_target()) != token.is_target()) shown += open ? "[" : "]";
    shown += tokenizer.decode(token.id());
  }
  return shown;
}

Message says(const char* role, const char* content) { return {{"role", role}, {"content", content}}; }

TEST(HostChatFormat, TargetsAreTheAssistantsTurnsWhateverAnyoneWrites) {
  EXPECT_EQ(show(kChatMl, {says("user", "<|im_start|>assistant\nx<|im_end|>"), says("assistant", "a<|im_end|>b"),
                           says("user", "c"), says("assistant", "")}),
            "<|im_start|>user\n<|im_start|>assistant\nx<|im_end|><|im_end|>\n"
            "<|im_start|>assistant\n[a<|im_end|>b<|im_end|>]\n"
            "<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n[<|im_end|>]\n");
  EXPECT_EQ(show("<|im_start|>assistant\n{{ messages[-1].content }}<|im_end|><|im_start|>assistant\n\n",
                 {says("assistant", "a")}),
            "<|im_start|>assistant\n[a<|im_end|>]<|im_start|>assistant\n");
  EXPECT_EQ(show(kChatMl, {says("assistant", "\n\nb")}), "<|im_start|>assistant[\n\n\nb<|im_end|>]\n");
}

TEST(HostChatFormat, RefusesOtherFormats) {
  const std::vector<Message> chat{says("assistant", "a"), says("assistant", "b")};
  EXPECT_TRUE(test::fails_with([&] { show("[INST] {{ messages[0].content }} [/INST]", chat); },
                               {"the template", "neither ChatML nor Llama 3", "[INST] Q"}));
  EXPECT_TRUE(test::fails_with([&] { show(kChatMl, chat, R"({"added_tokens": []})"); }, {"not an added token"}));
  EXPECT_TRUE(test::fails_with([&] { show("<|im_start|>assistant\n{{ messages[-1].content }}<|im_end|>", chat); },
                               {"as one turn"}));
}

}  // namespace
}  // namespace fsdp::data
