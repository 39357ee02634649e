#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "fsdp/trainer.h"

namespace CLI {
class App;
}

namespace fsdp::cli {

/// The real numbers that an option takes.
struct Interval {
  double low;
  bool includes_low;
  double high;  // Excluded.
};

inline constexpr Interval kNotNegative{0, true, 1e38};
inline constexpr Interval kFraction{0, true, 1};

/// One command's options, from the command line and from the TOML file that --config names. The command line wins.
/// It keeps CLI11 out of the other files, and words errors so that they say what an option takes.
class OptionParser {
 public:
  using Names = std::vector<std::string>;
  using ValuesByName = std::map<std::string, std::vector<std::string>>;

  OptionParser(std::string command, const std::string& description, const std::string& example);
  ~OptionParser();

  /// The heading in --help for the options that follow.
  void section(std::string heading) { section_ = std::move(heading); }

  void flag(const std::string& name, bool& target, const std::string& help);
  /// A name without dashes is positional.
  template <class Text>
  void text(const std::string& name, const char* value_name, Text& target, const std::string& help) {
    add(name, value_name, 1, help, [name, &target](const Values& given) {
      require_not_empty(name, given);
      target = given[0];
    });
  }

  template <class Text>
  void repeated(const std::string& name, const char* value_name, std::vector<Text>& target, const std::string& help) {
    add(name, value_name, kAnyCount, help, [name, &target](const Values& given) {
      require_not_empty(name, given);
      target.assign(given.begin(), given.end());
    });
  }

  /// Like repeated(), but it also takes all the words up to the next option, as a shell makes of a glob.
  void paths(const std::string& name, std::vector<std::filesystem::path>& target, const std::string& help);

  void pair(const std::string& name, double& first, double& second, const Interval& interval, const std::string& help);

  /// Such as 2GiB, 500MB or 4096.
  void size(const std::string& name, int64_t& bytes, const std::string& help);

  /// Such as 90s, 30m, 2h or 0.
  void duration(const std::string& name, std::optional<double>& seconds, const std::string& help);

  /// Such as 100 or 3%.
  void steps(const std::string& name, std::optional<StepCount>& count, const std::string& help);

  /// Such as prompt=question,completion=answer. The option may be repeated.
  void assignments(const std::string& name, std::map<std::string, std::string>& values, const std::string& help);

  template <class Target>
  void whole(const std::string& name, Target& target, uint64_t low, uint64_t high, const std::string& help) {
    add(name, "N", 1, help,
        [=, &target](const Values& given) { assign(target, parse_whole(name, given[0], low, high)); });
  }

  template <class Target>
  void real(const std::string& name, Target& target, const Interval& interval, const std::string& help) {
    add(name, "X", 1, help,
        [=, &target](const Values& given) { assign(target, parse_real(name, given[0], interval)); });
  }

  template <class Value, class Target>
  void choice(const std::string& name, Target& target, const std::vector<std::pair<std::string_view, Value>>& choices,
              const std::string& help) {
    std::vector<std::string_view> names;
    names.reserve(choices.size());
    for (const auto& each : choices) names.push_back(each.first);
    add_choice(name, names, help, [choices, &target](size_t index) { target = choices[index].second; });
  }

  // Rules for options that were added before.
  void needs(const Names& names) { needed_ = names; }
  /// With `flag`, these are not needed after all.
  void waives(const std::string& flag, const Names& names) {
    for (const std::string& name : names) waivers_[name] = flag;
  }
  /// Only one may be given, but one on the command line replaces the other in the file.
  void rivals(const std::string& first, const std::string& second) { rivals_.emplace_back(first, second); }

  /// Values for the options that neither the command line nor the file has. Errors name their `origin`.
  void inherit(ValuesByName values, std::string origin) {
    inherited_ = std::move(values);
    inherited_origin_ = std::move(origin);
  }

  /// False if the arguments ask for help.
  bool parse(const std::vector<std::string>& arguments);
  std::string help() const;

  /// True if `name` was given, unless only the file has it and the command line has `unless`.
  bool given(const std::string& name, const std::string& unless = {}) const;
  ValuesByName given_values() const;
  /// The command and what was given, in a fixed order.
  std::string summary(const Names& except) const;

 private:
  using Values = std::vector<std::string>;
  using Setter = std::function<void(const Values&)>;

  static constexpr size_t kAnyCount = -1;

  struct Option {
    size_t count;  // Of its values. A flag has none on the command line, and true or false here.
    Setter set;
    Values values;
    std::string origin;  // In the file. Empty for the command line.
  };

  template <class Target, class Value>
  static void assign(Target& target, Value value) {
    target = static_cast<Target>(value);
  }

  template <class Target, class Value>
  static void assign(std::optional<Target>& target, Value value) {
    target = static_cast<Target>(value);
  }

  static void require_not_empty(const std::string& name, const Values& given);
  static uint64_t parse_whole(const std::string& name, const std::string& value, uint64_t low, uint64_t high);
  static double parse_real(const std::string& name, const std::string& value, const Interval& interval);

  void add(const std::string& name, const std::string& value_name, size_t count, const std::string& help, Setter set);
  void add_choice(const std::string& name, const std::vector<std::string_view>& names, const std::string& help,
                  const std::function<void(size_t)>& set);
  bool on_command_line(const std::string& name) const;
  std::string advise_on(const std::string& unknown) const;
  bool read_command_line(const std::vector<std::string>& arguments);
  void read_file(const std::string& path);
  void read_inherited();
  bool waived(const std::string& name) const;
  static void apply(const std::string& name, const Option& option);

  std::string command_;
  std::string section_ = "Options";
  std::map<std::string, Option> options_;
  Names needed_;
  std::map<std::string, std::string> waivers_;
  ValuesByName inherited_;
  std::string inherited_origin_;
  std::vector<std::pair<std::string, std::string>> rivals_;
  std::unique_ptr<CLI::App> app_;
};

}  // namespace fsdp::cli
