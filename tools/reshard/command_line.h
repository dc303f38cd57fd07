#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <CLI/CLI.hpp>

#include "interface/support/fail.h"

namespace reshard::cli {

/// A Command declares the arguments of one command. Each is stored in its target as it is parsed, and a bad word
/// is an InputError that names the option.
class Command {
 public:
  Command(CLI::App& program, const char* name, const char* summary, const std::string& footer)
      : app_(*program.add_subcommand(name, summary)->footer(footer)) {}

  [[nodiscard]] bool chosen() const { return app_.parsed(); }

  template <class Target, class Parse>
  CLI::Option* parsed(const char* name, const std::string& placeholder, const char* help, Target& target,
                      Parse parse) const {
    const auto store = [name, &target, parse](const std::string& word) {
      target = within(name, [&] { return parse(word); });
    };
    return app_.add_option_function<std::string>(name, store, help)->type_name(placeholder);
  }

  template <class Target>
  CLI::Option* word(const char* name, const char* placeholder, const char* help, Target& target) const {
    return parsed(name, placeholder, help, target, [](const std::string& word) { return word; });
  }

  /// An option that may be repeated, with one word each time.
  template <class Element, class Parse>
  CLI::Option* repeated(const char* name, const char* placeholder, const char* help, std::vector<Element>& target,
                        Parse parse) const {
    const auto store = [name, &target, parse](const std::vector<std::string>& words) {
      for (const std::string& word : words) target.push_back(within(name, [&] { return parse(word); }));
    };
    return app_.add_option_function<std::vector<std::string>>(name, store, help)
        ->type_name(placeholder)
        ->allow_extra_args(false);
  }

  template <class Value, class Target>
  CLI::Option* choice(const char* name, const char* help, Target& target,
                      std::vector<std::pair<std::string, Value>> choices) const {
    std::string words;
    for (const auto& known : choices) words += (words.empty() ? "" : "|") + known.first;
    return parsed(name, words, help, target, [choices = std::move(choices), words](const std::string& word) {
      for (const auto& known : choices) {
        if (word == known.first) return known.second;
      }
      fail("'{}' is not one of {}", word, words);
    });
  }

  CLI::Option* flag(const char* name, const char* help, bool& target) const {
    return app_.add_flag(name, target, help)->disable_flag_override();
  }

  /// A flag that turns `target` off.
  CLI::Option* negation(const char* name, const char* help, bool& target) const {
    const auto turn_off = [&target] { target = false; };
    return app_.add_flag_callback(name, turn_off, help)->disable_flag_override();
  }

  /// Runs once all the words are stored, to refuse combinations of values. A command can have only one.
  void check(std::function<void()> combinations) const { app_.callback(std::move(combinations)); }

 private:
  CLI::App& app_;
};

}  // namespace reshard::cli
