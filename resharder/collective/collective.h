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

/// A Collective gives the points at which all processes go on together, or all throw the same error.
///
/// Each process states its `terms`: a line for what it is doing, and a line for each thing that must be
/// the same everywhere. Process 0 collects them and gives its result, so it can name a silent process.
class Collective {
 public:
  /// An invalid timeout is replaced, so that the processes can still agree to fail on it.
  Collective(ControlPlane& control, Seconds timeout);

  [[nodiscard]] ControlPlane& control() const { return control_; }
  [[nodiscard]] Deadline deadline() const { return after(timeout_); }

  /// Throws if any process has a `failure`, states other terms, or is still silent shortly after `deadline`.
  /// Allocates nothing on success, once it has seen terms as long.
  void agree(std::string_view terms, const std::exception_ptr& failure, Deadline deadline);

  /// Runs `action`, and agrees with whatever it throws. It may make collective calls itself: the other processes then
  /// learn of a failure in the next of those.
  template <class Action>
  void run_all(std::string_view terms, Action&& action) {
    const std::exception_ptr failure = own_failure_of(action);
    agree(terms, failure, deadline());
  }

  /// What `action` throws, for an agreement to follow. A failure that all processes have already shared is thrown on.
  template <class Action>
  [[nodiscard]] std::exception_ptr own_failure_of(Action&& action) {
    const std::size_t earlier_failures = shared_failures_;
    std::exception_ptr failure = failure_of(action);
    if (failure && shared_failures_ != earlier_failures) std::rethrow_exception(failure);
    return failure;
  }

  /// Agrees, and returns every process's `contribution`.
  [[nodiscard]] std::vector<std::string> all_gather(std::string_view terms, std::string_view contribution);
  /// The same, but only process 0 gets them.
  [[nodiscard]] std::vector<std::string> gather(std::string_view terms, std::string_view contribution);

  /// Agrees, and returns every process's `records`, one after another.
  template <class Record>
  [[nodiscard]] std::vector<Record> all_gather_records(std::string_view terms, std::span<const Record> records) {
    std::vector<Record> all;
    for (const std::string& bytes : all_gather(terms, bytes_of(records))) {
      require_size(bytes.size(), bytes.size() / sizeof(Record) * sizeof(Record));
      for (std::size_t at = 0; at < bytes.size(); at += sizeof(Record)) {
        std::memcpy(&all.emplace_back(), bytes.data() + at, sizeof(Record));
      }
    }
    return all;
  }

  /// As agree(), and replaces each of `values` by its sum over all processes.
  template <class Value>
  void all_reduce(std::string_view terms, const std::exception_ptr& failure, std::span<Value> values,
                  Deadline deadline) {
    const auto add = [](std::string& result, std::string_view contribution) {
      if (result.size() == 1) return static_cast<void>(result += contribution);
      require_size(contribution.size(), result.size() - 1);
      for (std::size_t at = 0; at < contribution.size(); at += sizeof(Value)) {
        std::array<Value, 2> terms_of_sum;
        std::memcpy(&terms_of_sum[0], &result[1 + at], sizeof(Value));
        std::memcpy(&terms_of_sum[1], &contribution[at], sizeof(Value));
        terms_of_sum[0] += terms_of_sum[1];
        std::memcpy(&result[1 + at], &terms_of_sum[0], sizeof(Value));
      }
    };
    exchange(terms, failure, bytes_of<Value>(values), add, deadline);
    require_size(result_.size() - 1, values.size_bytes());
    if (!values.empty()) std::memcpy(values.data(), &result_[1], values.size_bytes());
  }

 private:
  /// Adds a process's contribution to the result. If it is null, only process 0 has the contributions.
  using Fold = void (*)(std::string& result, std::string_view contribution);

  template <class Record>
  [[nodiscard]] static std::string_view bytes_of(std::span<const Record> records) {
    static_assert(std::has_unique_object_representations_v<Record>);
    return {reinterpret_cast<const char*>(records.data()), records.size_bytes()};
  }
  static void require_size(std::size_t given, std::size_t wanted);

  /// Leaves the folded contributions in `result_`, after its first byte.
  void exchange(std::string_view terms, const std::exception_ptr& failure, std::string_view contribution, Fold fold,
                Deadline deadline);
  void await_result(std::string_view terms, Deadline deadline);
  /// Puts the peer's next message, if it has come, in place of its report.
  [[nodiscard]] bool hear_from(int peer, Deadline deadline);
  /// Takes in all that has come. Returns whether a peer has given up.
  [[nodiscard]] bool hear_from_all(Deadline deadline);
  void collect(std::string_view terms, Fold fold, Deadline deadline);
  void decide(std::string_view terms, Fold fold);
  [[nodiscard]] std::string silence(std::span<const int> who, std::string_view terms) const;
  [[nodiscard]] std::string protocol_error(int process) const;
  [[nodiscard]] std::string disagreement(std::string_view ours, std::string_view theirs, int process) const;

  ControlPlane& control_;
  Seconds timeout_;
  Clock::duration grace_;
  std::vector<std::string> reports_;  ///< Process 0 has everyone's; the others, their own. Empty if silent.
  std::string result_;
  std::size_t shared_failures_ = 0;
};

}  // namespace reshard
