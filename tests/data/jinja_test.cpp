// tests/parity/test_jinja.py compares the meaning of templates with jinja2's. These tests are of what that lacks.
#include "data/chat/jinja/template.h"
#include "tests/support/expect.h"

namespace fsdp::data::jinja {
namespace {

constexpr Origin kWordsOrigin = kFirstDataOrigin;

Text render_with_words(std::string_view source, std::string_view words = " a,é ") {
  Dict variables;
  variables.set("words", Value(Text(words, kWordsOrigin)));
  Budget budget;
  return Template(source).render(variables, {.tm_mday = 3, .tm_mon = 1, .tm_year = 125}, budget);
}

/// Returns the output, with brackets around what came from the variable `words`.
std::string show_origins(std::string_view source, std::string_view words = " a,é ") {
  const Text text = render_with_words(source, words);
  std::string shown(text.view());
  for (const Span& span : text.spans()) {
    const size_t added = shown.size() - text.size();
    if (span.origin == kWordsOrigin) shown.insert(span.end + added, "]").insert(span.begin + added, "[");
  }
  return shown;
}

std::string times(std::string_view text, int count) {
  std::string all;
  for (int i = 0; i < count; ++i) all += text;
  return all;
}

void expect_refusals(const std::vector<std::pair<std::string, std::string_view>>& cases) {
  for (const auto& each : cases) {
    EXPECT_TRUE(test::fails_with([&] { render_with_words(each.first); }, {each.second})) << each.first.substr(0, 80);
  }
}

TEST(HostJinja, DataKeepsItsOriginThroughStringOperations) {
  EXPECT_EQ(show_origins("{{ '<' + words | trim ~ '>' }}"), "<[a,é]>");
  EXPECT_EQ(show_origins("{{ words.split(',') | reverse | join('+') }}"), "[é ]+[ a]");
  EXPECT_EQ(show_origins("{{ ('x' + words).replace(',', ';')[2:-1] | upper }}"), "[A];[É]");
  EXPECT_EQ(show_origins("{{ {'k': words} | tojson(true) }}"), R"({"k": "[ a,\u00e9 ]"})");
  EXPECT_EQ(show_origins("{% macro m(x) %}{{ '%s!' % x }}{% endmacro %}{% set y %}{{ m(words) }}{% endset %}{{ y }}"),
            "[ a,é ]!");
  EXPECT_EQ(show_origins("<{{ words | trim }}>", " \n"), "<[]>");
}

TEST(HostJinja, StrftimeNowPrintsTheGivenDate) {
  EXPECT_EQ(render_with_words("{{ strftime_now('%d %b %Y%Z %%') }}").view(), "03 Feb 2025 %");
}

TEST(HostJinja, NamespacesThatHoldEachOtherAreFreed) {
  EXPECT_EQ(render_with_words("{% set a = namespace(n=1) %}{% set a.all = [a] %}{{ a.all[0].all[0].n }}").view(), "1");
}

TEST(HostJinja, RefusesByNameWhatItLacks) {
  expect_refusals({{"{% include 'other' %}", "the tag 'include' is not supported"},
                   {"{% for a in [] recursive %}{% endfor %}", "'recursive'"},
                   {"{{ words | wordwrap }}", "the filter 'wordwrap'"},
                   {"{{ [1] | map('wordwrap') }}", "'wordwrap'"},
                   {"{{ words is filter }}", "the test 'filter'"},
                   {"{{ words.swapcase() }}", "'swapcase'"},
                   {"{{ cycler(1) }}", "'cycler'"},
                   {"{% for a in [1] %}{{ loop.changed(a) }}{% endfor %}", "loop.changed"},
                   {"{{ [1] | select }}", "printing a generator"},
                   {"{{ words | trim(side=1) }}", "'side'"},
                   {"{{ '\\N{DASH}' }}", "escape"},
                   {"{% set n = namespace() %}{% with %}{% macro m() %}{% endmacro %}{% set n.m = m %}{% endwith %}"
                    "{{ n.m() }}",
                    "after the block that made it has ended"}});
}

TEST(HostJinja, ErrorsNameTheLineAndTheCause) {
  expect_refusals(
      {{"\n\n{{ 'a' + nothing }}", "line 3: '+' cannot be applied to a string and the undefined 'nothing'"},
       {"{% macro m() %}\n{{ a.b }}{% endmacro %}\n{{ m() }}", "line 2: the undefined 'a' has no attribute"},
       {"{{ raise_exception('roles must alternate') }}", "roles must alternate"},
       {"{{ [].append(1) }}", "'append' cannot be called"},
       {"{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}", "too many arguments"},
       {"{% set a, b = [1] %}", "unpacked"},
       {"{{ 1 // 0 }}", "zero"},
       {"\n{% if true %}", "line 2: a block is not closed with 'endif'"},
       {"{% endfor %}", "matches no open block"},
       {"{% break %}", "outside a loop"},
       {"{{ 'a", "not closed"},
       {"{# a", "not closed"},
       {"{% raw %}", "not closed"},
       {"\xff", "UTF-8"}});
}

TEST(HostJinja, RefusesWhatIsPastItsLimits) {
  const std::string doubled_lists = "{% set a = [1] %}" + times("{% set a = [a, a] %}", 60);
  expect_refusals({{times(" ", 300'000), "256 KiB"},
                   {"{{ " + times("(", 200) + times(")", 200) + " }}", "deeper"},
                   {"{{ " + times("not ", 200) + " }}", "deeper"},
                   {times("{% if 1 %}", 200), "deeper"},
                   {"{{ 1" + times("+1", 2000) + " }}", "deeper"},
                   {"{% set a = [] %}" + times("{% set a = [a] %}", 200), "deeper"},
                   {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recurse"},
                   {"{% set a = 'abcd' %}" + times("{% set a = a + a %}", 30), "32.0 MiB"},
                   {"{{ [1, 2] * 9999999999 }}", "items"},
                   {"{{ range(9999999999) }}", "100000"},
                   {"{{ 2 ** 64 }}", "too large"},
                   {doubled_lists + "{{ a == a }}", "steps"},
                   {"{% set a = 'x' * 99999 %}{% for i in range(99999) %}{% set b = a + a %}{% endfor %}", "steps"}});
}

}  // namespace
}  // namespace fsdp::data::jinja
