#pragma once

#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "interface/transport.h"

namespace reshard {

/// The points at which all processes go on together, or all throw the same error.
///
/// Each process states its `terms`: a line for what it is doing, and a line for each thing that must be
/// the same everywhere. Process 0 collects them and gives its verdict, so it can name a silent process.
class Agreement {
 public:
  /// An invalid timeout is replaced, so that the processes can still agree to fail on it.
  Agreement(ControlPlane& control, Seconds timeout);

  [[nodiscard]] ControlPlane& control() const { return control_; }
  [[nodiscard]] Deadline deadline() const { return after(timeout_); }

  /// Throws if any process has a `failure`, states other terms, or is still silent shortly after `deadline`.
  /// Allocates nothing on success, once it has seen terms as long.
  void settle(std::string_view terms, const std::exception_ptr& failure, Deadline deadline);

  /// Runs `action`, and settles with whatever it throws.
  template <class Action>
  void together(std::string_view terms, Action&& action) {
    const std::exception_ptr failure = failure_of(action);
    settle(terms, failure, deadline());
  }

  /// Settles, and returns every process's `contribution`.
  [[nodiscard]] std::vector<std::string> gather(std::string_view terms, std::string_view contribution);
  /// The same, but only process 0 gets them.
  [[nodiscard]] std::vector<std::string> gather_at_first(std::string_view terms, std::string_view contribution);

  template <class Action>
  [[nodiscard]] static std::exception_ptr failure_of(Action&& action) noexcept {
    try {
      action();
    } catch (...) {
      return std::current_exception();
    }
    return nullptr;
  }

 private:
  enum class Audience { all, first };

  /// For an audience of all, leaves the joined contributions in `verdict_`, after its first byte.
  void exchange(std::string_view terms, const std::exception_ptr& failure, std::string_view contribution,
                Audience audience, Deadline deadline);
  void collect(std::string_view terms, Audience audience, Deadline deadline);
  void judge(std::string_view terms, Audience audience);
  [[nodiscard]] std::string silence(std::span<const int> who, std::string_view terms) const;
  [[nodiscard]] std::string disagreement(std::string_view ours, std::string_view theirs, int process) const;

  ControlPlane& control_;
  Seconds timeout_;
  Clock::duration grace_;
  std::vector<std::string> reports_;  ///< Process 0 has everyone's; the others, their own. Empty if silent.
  std::string verdict_;
};

}  // namespace reshard
