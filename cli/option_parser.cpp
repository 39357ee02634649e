#include "cli/option_parser.h"

#include <CLI/CLI.hpp>

#include <algorithm>
#include <charconv>

#include "cli/check.h"
#include "cli/config_file.h"
#include "cli/other_trainers.h"

namespace fsdp::cli {
namespace {

constexpr const char* kConfig = "--config";

/// In decimal, and with nothing after it. CLI11 would read 010 as eight.
template <class Number>
bool parse_number(const std::string& text, Number& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

}  // namespace

OptionParser::OptionParser(std::string command, const std::string& description, const std::string& example)
    : command_(std::move(command)), app_(std::make_unique<CLI::App>(description + "\n", "fsdp " + command_)) {
  app_->get_formatter()->column_width(30);
  app_->footer("Example:\n  " + example);
  app_->allow_extras();
  app_->set_help_flag("-h,--help", "Show this help");
  add(kConfig, "FILE", 1, "A TOML file of these options, such as: threads = 4", [](const Values& /*path*/) {});
}

OptionParser::~OptionParser() = default;

void OptionParser::add(const std::string& name, const std::string& value_name, size_t count, const std::string& help,
                       Setter set) {
  Values& values = (options_[name] = {count, std::move(set)}).values;
  CLI::Option* option = nullptr;
  if (count == 0) {
    option = app_->add_flag_function(
        name, [&values](int64_t on) { values = {on > 0 ? "true" : "false"}; }, help);
  } else {
    const auto keep = [&values](const Values& given) { return values = given, true; };
    option = app_->add_option(name, CLI::callback_t(keep), help)->type_name(value_name)->type_size(count == 2 ? 2 : 1);
  }
  option->group(section_)->multi_option_policy(count == kAnyCount ? CLI::MultiOptionPolicy::TakeAll
                                                                  : CLI::MultiOptionPolicy::TakeLast);
}

void OptionParser::flag(const std::string& name, bool& target, const std::string& help) {
  add(name, "", 0, help, [name, &target](const Values& given) {
    require(given[0] == "true" || given[0] == "false", "{} takes true or false, not {}", name, quote(given[0]));
    target = given[0] == "true";
  });
}

void OptionParser::require_not_empty(const std::string& name, const Values& given) {
  require(std::ranges::none_of(given, &std::string::empty), "{} is empty. Give it a value", name);
}

void OptionParser::paths(const std::string& name, std::vector<std::filesystem::path>& target, const std::string& help) {
  repeated(name, "PATH", target, help);
  app_->get_option(name)->allow_extra_args();
}

void OptionParser::pair(const std::string& name, double& first, double& second, const Interval& interval,
                        const std::string& help) {
  add(name, "A B", 2, help, [name, interval, &first, &second](const Values& given) {
    first = parse_real(name, given[0], interval);
    second = parse_real(name, given[1], interval);
  });
}

void OptionParser::size(const std::string& name, int64_t& bytes, const std::string& help) {
  add(name, "SIZE", 1, help, [name, &bytes](const Values& given) {
    const int64_t parsed = parse_bytes(given[0]).value_or(0);
    require(parsed >= 1, "{} takes a size such as 2GiB or 500MB, not {}", name, quote(given[0]));
    bytes = parsed;
  });
}

void OptionParser::duration(const std::string& name, std::optional<double>& seconds, const std::string& help) {
  add(name, "DURATION", 1, help, [name, &seconds](const Values& given) {
    const std::map<std::string, double> units{{"", 0}, {"s", 1}, {"m", 60}, {"h", 3600}};
    const std::string& text = given[0];
    const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
    const auto unit = units.find(text.substr(digits));
    double count = 0;
    const bool parsed = unit != units.end() && parse_number(text.substr(0, digits), count);
    require(parsed && (unit->second > 0 || count == 0), "{} takes a duration such as 90s, 30m or 2h, or 0, not {}",
            name, quote(text));
    seconds = count * unit->second;
  });
}

void OptionParser::steps(const std::string& name, std::optional<StepCount>& count, const std::string& help) {
  add(name, "N|P%", 1, help, [name, &count](const Values& given) {
    constexpr uint32_t kMostSteps = 1'000'000'000;
    const std::string& text = given[0];
    uint32_t whole = 0;
    double percent = -1;
    const bool is_share = text.ends_with('%') && parse_number(text.substr(0, text.size() - 1), percent);
    require(is_share ? percent >= 0 && percent <= 100 : parse_number(text, whole) && whole <= kMostSteps,
            "{} takes a whole number of steps up to {}, or a share of the run such as 3%, not {}", name, kMostSteps,
            quote(text));
    count = is_share ? StepCount::share(percent / 100) : StepCount(whole);
  });
}

void OptionParser::assignments(const std::string& name, std::map<std::string, std::string>& values,
                               const std::string& help) {
  add(name, "A=B,...", kAnyCount, help, [name, &values](const Values& given) {
    require_not_empty(name, given);
    for (const std::string& list : given) {
      for (const std::string& each : CLI::detail::split(list, ',')) {
        const size_t sign = std::min(each.find('='), each.size());
        const std::string key = CLI::detail::trim_copy(each.substr(0, sign));
        const std::string value = CLI::detail::trim_copy(each.substr(std::min(sign + 1, each.size())));
        require(!key.empty() && !value.empty(), "{} takes pairs such as prompt=question,completion=answer, not {}",
                name, quote(list));
        require(values.emplace(key, value).second, "{} names {} twice. Give it once", name, quote(key));
      }
    }
  });
}

void OptionParser::add_choice(const std::string& name, const std::vector<std::string_view>& names,
                              const std::string& help, const std::function<void(size_t)>& set) {
  std::string value_name;
  for (const std::string_view each : names) value_name += fmt::format("{}{}", value_name.empty() ? "" : "|", each);
  add(name, value_name, 1, help, [=](const Values& given) {
    const auto found = std::ranges::find(names, given[0]);
    require(found != names.end(), "{} takes {}, not {}", name, format_list(names), quote(given[0]));
    set(found - names.begin());
  });
}

uint64_t OptionParser::parse_whole(const std::string& name, const std::string& value, uint64_t low, uint64_t high) {
  uint64_t number = 0;
  require(parse_number(value, number) && number >= low && number <= high,
          "{} takes a whole number from {} to {}, not {}", name, low, high, quote(value));
  return number;
}

double OptionParser::parse_real(const std::string& name, const std::string& value, const Interval& interval) {
  double number = 0;
  const bool parsed = parse_number(value, number);
  const bool above = number > interval.low || (interval.includes_low && number == interval.low);
  require(parsed && above && number < interval.high, "{} takes a number {} {:g} and below {:g}, not {}", name,
          interval.includes_low ? "of at least" : "above", interval.low, interval.high, quote(value));
  return number;
}

/// Returns the remedy for an option that the command does not have, which may be another trainer's name for one.
std::string OptionParser::advise_on(const std::string& unknown) const {
  std::string name = unknown.substr(0, unknown.find('='));
  std::ranges::replace(name, '_', '-');
  const bool respelt = name != unknown && name.starts_with("--") && options_.contains(name);
  const std::optional<Counterpart> ours = respelt ? Counterpart{name} : find_counterpart(name);
  std::string advice;
  if (ours && options_.contains(std::string(ours->option))) {
    advice = ours->advice.empty() ? fmt::format("Give {}. ", ours->option) : fmt::format("{}. ", ours->advice);
  }
  return fmt::format("{}See fsdp {} --help", advice, command_);
}

bool OptionParser::read_command_line(const std::vector<std::string>& arguments) {
  // CLI11 would take the next option for a value that was left out.
  for (size_t at = 0; at < arguments.size(); ++at) {
    const auto option = options_.find(arguments[at]);
    if (option == options_.end() || !arguments[at].starts_with("--")) continue;
    const size_t count = option->second.count == kAnyCount ? 1 : option->second.count;
    for (size_t next = at + 1; next <= at + count; ++next) {
      const bool present =
          next < arguments.size() && !(arguments[next].starts_with("--") && options_.contains(arguments[next]));
      require(present, "{} needs {} after it. See fsdp {} --help", arguments[at],
              count == 1 ? "a value" : "two values, with a space between them,", command_);
    }
  }
  try {
    app_->parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForHelp&) {
    return false;
  } catch (const CLI::ParseError& error) {
    fail("{}. See fsdp {} --help", error.what(), command_);
  }
  if (const std::vector<std::string> extras = app_->remaining(); !extras.empty()) {
    fail("{} {}. {}", extras[0].starts_with("-") ? "there is no option" : "unexpected argument", quote(extras[0]),
         advise_on(extras[0]));
  }
  for (const auto& [name, option] : options_) {
    if (option.count == kAnyCount) continue;
    // Saying the same thing twice loses nothing, but a second value would silently replace the first.
    const Values& all = app_->get_option(name)->results();
    const size_t count = std::max<size_t>(option.count, 1);
    for (size_t at = count; at < all.size(); ++at) {
      require(all[at] == all[at % count], "{} is given more than once, with {} and with {}. Give it once", name,
              quote(all[at % count]), quote(all[at]));
    }
  }
  return true;
}

void OptionParser::read_file(const std::string& path) {
  for (ConfigEntry& entry : read_config_file(path, command_)) {
    const auto found = options_.find(entry.name);
    require(found != options_.end() && entry.name != kConfig, "{}: fsdp {} has no option {}. {}", entry.origin,
            command_, quote(entry.name.substr(2)), advise_on(entry.name));
    Option& option = found->second;
    require(option.count == kAnyCount || entry.values.size() == std::max<size_t>(option.count, 1), "{}: {} takes {}",
            entry.origin, entry.name, option.count == 2 ? "a list of two values" : "one value");
    if (on_command_line(entry.name)) continue;
    option.values = std::move(entry.values);
    option.origin = std::move(entry.origin);
  }
}

void OptionParser::read_inherited() {
  for (const auto& [name, values] : inherited_) {
    const auto found = options_.find(name);
    require(found != options_.end(), "{}: fsdp {} has no option {}. Use the fsdp that began the run", inherited_origin_,
            command_, quote(name));
    bool replaced = given(name);
    for (const auto& [first, second] : rivals_) {
      replaced = replaced || (first == name && given(second)) || (second == name && given(first));
    }
    if (replaced) continue;
    found->second.values = values;
    found->second.origin = inherited_origin_;
  }
}

bool OptionParser::waived(const std::string& name) const {
  const auto flag = waivers_.find(name);
  return flag != waivers_.end() && options_.at(flag->second).values == Values{"true"};
}

void OptionParser::apply(const std::string& name, const Option& option) {
  try {
    require(option.count != 2 || option.values.size() == 2, "{} needs two values", name);
    option.set(option.values);
  } catch (const Error& error) {
    if (option.origin.empty()) throw;
    fail("{}: {}", option.origin, error.what());
  }
}

bool OptionParser::parse(const std::vector<std::string>& arguments) {
  if (!read_command_line(arguments)) return false;
  if (given(kConfig)) read_file(options_.at(kConfig).values[0]);
  read_inherited();
  for (const auto& [first, second] : rivals_) {
    if (!given(first, second)) options_.at(first).values.clear();
    if (!given(second, first)) options_.at(second).values.clear();
    require(!given(first) || !given(second), "{} and {} contradict each other. Give one of them", first, second);
  }
  for (const std::string& name : needed_) {
    require(given(name) || waived(name), "{} is required. See fsdp {} --help", name, command_);
  }
  for (const auto& [name, option] : options_) {
    if (given(name)) apply(name, option);
  }
  return true;
}

std::string OptionParser::help() const {
  for (const std::string& name : needed_) app_->get_option(name)->required();  // Parsing must leave them to the file.
  return app_->help();
}

bool OptionParser::on_command_line(const std::string& name) const {
  return given(name) && options_.at(name).origin.empty();
}

bool OptionParser::given(const std::string& name, const std::string& unless) const {
  const Option& option = options_.at(name);
  return !option.values.empty() && (option.origin.empty() || unless.empty() || !on_command_line(unless));
}

OptionParser::ValuesByName OptionParser::given_values() const {
  ValuesByName values;
  for (const auto& [name, option] : options_) {
    if (given(name) && name != kConfig) values[name] = option.values;
  }
  return values;
}

std::string OptionParser::summary(const Names& except) const {
  std::string text = command_;
  for (const auto& [name, option] : options_) {
    if (!given(name) || name == kConfig || std::ranges::find(except, name) != except.end()) continue;
    text += " " + name;
    for (const std::string& value : option.values) text += " " + value;
  }
  return text;
}

}  // namespace fsdp::cli
