#pragma once

#include <array>
#include <cstring>
#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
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

  /// Settles, and returns every process's `records`, one after another.
  template <class Record>
  [[nodiscard]] std::vector<Record> gather_records(std::string_view terms, std::span<const Record> records) {
    std::vector<Record> all;
    for (const std::string& bytes : gather(terms, bytes_of(records))) {
      require_size(bytes.size(), bytes.size() / sizeof(Record) * sizeof(Record));
      for (std::size_t at = 0; at < bytes.size(); at += sizeof(Record)) {
        std::memcpy(&all.emplace_back(), bytes.data() + at, sizeof(Record));
      }
    }
    return all;
  }

  /// As settle(), and replaces each of `parts` by its sum over all processes.
  template <class Part>
  void add_up(std::string_view terms, const std::exception_ptr& failure, std::span<Part> parts, Deadline deadline) {
    const auto add = [](std::string& verdict, std::string_view contribution) {
      if (verdict.size() == 1) return static_cast<void>(verdict += contribution);
      require_size(contribution.size(), verdict.size() - 1);
      for (std::size_t at = 0; at < contribution.size(); at += sizeof(Part)) {
        std::array<Part, 2> terms_of_sum;
        std::memcpy(&terms_of_sum[0], &verdict[1 + at], sizeof(Part));
        std::memcpy(&terms_of_sum[1], &contribution[at], sizeof(Part));
        terms_of_sum[0] += terms_of_sum[1];
        std::memcpy(&verdict[1 + at], &terms_of_sum[0], sizeof(Part));
      }
    };
    exchange(terms, failure, bytes_of<Part>(parts), add, deadline);
    require_size(verdict_.size() - 1, parts.size_bytes());
    if (!parts.empty()) std::memcpy(parts.data(), &verdict_[1], parts.size_bytes());
  }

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
  /// Adds a process's contribution to the verdict. If it is null, only process 0 has the contributions.
  using Fold = void (*)(std::string& verdict, std::string_view contribution);

  template <class Record>
  [[nodiscard]] static std::string_view bytes_of(std::span<const Record> records) {
    static_assert(std::has_unique_object_representations_v<Record>);
    return {reinterpret_cast<const char*>(records.data()), records.size_bytes()};
  }
  static void require_size(std::size_t given, std::size_t wanted);

  /// Leaves the folded contributions in `verdict_`, after its first byte.
  void exchange(std::string_view terms, const std::exception_ptr& failure, std::string_view contribution, Fold fold,
                Deadline deadline);
  void await_verdict(std::string_view terms, Deadline deadline);
  /// Puts the peer's next message, if it has come, in place of its report.
  [[nodiscard]] bool hear_from(int peer, Deadline deadline);
  /// Takes in all that has come. Returns whether a peer has given up.
  [[nodiscard]] bool hear_from_all(Deadline deadline);
  void collect(std::string_view terms, Fold fold, Deadline deadline);
  void judge(std::string_view terms, Fold fold);
  [[nodiscard]] std::string silence(std::span<const int> who, std::string_view terms) const;
  [[nodiscard]] std::string breach(int process) const;
  [[nodiscard]] std::string disagreement(std::string_view ours, std::string_view theirs, int process) const;

  ControlPlane& control_;
  Seconds timeout_;
  Clock::duration grace_;
  std::vector<std::string> reports_;  ///< Process 0 has everyone's; the others, their own. Empty if silent.
  std::string verdict_;
};

}  // namespace reshard
