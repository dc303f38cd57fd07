#include "resharder/collective/collective.h"

#include <algorithm>
#include <charconv>
#include <iterator>

#include <fmt/format.h>

#include "interface/support/fail.h"

// A message is one byte for its kind, and then either an error's text or fields of the form
// "<length>:<bytes>". A report's fields are the terms and the contribution; a result's, all contributions,
// unless it holds their sum instead.

namespace reshard {
namespace {

// Ordered by precedence: after a PeerError the group is lost, so that is the one to report.
enum Kind : char { kFine = '0', kInputError, kSystemError, kPeerError };

constexpr std::size_t kUsualMessageBytes = 256;
constexpr Seconds kFallbackTimeout = std::chrono::minutes(5);

void append_field(std::string& message, std::string_view field) {
  fmt::format_to(std::back_inserter(message), "{}:", field.size());
  message += field;
}

std::string_view take_field(std::string_view& fields) {
  std::size_t length = 0;
  const auto [colon, error] = std::from_chars(fields.data(), fields.data() + fields.size(), length);
  const std::size_t start = colon - fields.data() + 1;
  if (error != std::errc() || start > fields.size() || *colon != ':' || length > fields.size() - start) {
    fail<PeerError>("a control message is malformed");
  }
  const std::string_view field = fields.substr(start, length);
  fields.remove_prefix(start + length);
  return field;
}

bool has_kind(std::string_view message) {
  return !message.empty() && message.front() >= kFine && message.front() <= kPeerError;
}

std::string_view body_of(const std::string& message) { return std::string_view(message).substr(1); }

std::string_view first_line(std::string_view text) { return text.substr(0, text.find('\n')); }

std::string encode(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const InputError& error) {
    return char{kInputError} + std::string(error.what());
  } catch (const PeerError& error) {
    return char{kPeerError} + std::string(error.what());
  } catch (const std::exception& error) {
    return char{kSystemError} + explain(error);
  } catch (...) {
    return char{kSystemError} + std::string("an exception that is not a std::exception");
  }
}

}  // namespace

Collective::Collective(ControlPlane& control, Seconds timeout)
    : control_(control),
      timeout_(is_valid_timeout(timeout) ? timeout : kFallbackTimeout),
      grace_(std::chrono::duration_cast<Clock::duration>(std::min(timeout_ / 2, Seconds(1)))),
      reports_(control.process() == 0 ? control.processes() : 1) {
  for (std::string& report : reports_) report.reserve(kUsualMessageBytes);
  result_.reserve(kUsualMessageBytes + std::size_t{2} * control.processes());
}

void Collective::agree(std::string_view terms, const std::exception_ptr& failure, Deadline deadline) {
  exchange(terms, failure, {}, nullptr, deadline);
}

std::vector<std::string> Collective::all_gather(std::string_view terms, std::string_view contribution) {
  exchange(terms, nullptr, contribution, append_field, deadline());
  std::string_view fields = body_of(result_);
  std::vector<std::string> contributions(control_.processes());
  for (std::string& one : contributions) one = take_field(fields);
  return contributions;
}

std::vector<std::string> Collective::gather(std::string_view terms, std::string_view contribution) {
  exchange(terms, nullptr, contribution, nullptr, deadline());
  std::vector<std::string> contributions;
  if (control_.process() != 0) return contributions;
  for (const std::string& report : reports_) {
    std::string_view fields = body_of(report);
    take_field(fields);
    contributions.emplace_back(take_field(fields));
  }
  return contributions;
}

void Collective::require_size(std::size_t given, std::size_t wanted) {
  if (given != wanted) fail<PeerError>("a control message has {} bytes of figures, and not {}", given, wanted);
}

void Collective::exchange(std::string_view terms, const std::exception_ptr& failure, std::string_view contribution,
                          Fold fold, Deadline deadline) {
  if (control_.broken()) fail<PeerError>("the process group was lost to an earlier failure; make a new one");
  // A process that has been slow by itself still gets time to be heard.
  deadline = std::max(deadline, Clock::now());
  std::string& report = reports_.front();
  report.assign(1, kFine);
  append_field(report, terms);
  append_field(report, contribution);
  if (failure) report = encode(failure);

  if (control_.process() == 0) {
    collect(terms, fold, deadline + grace_);
    const Deadline handover = result_.front() == kPeerError ? Clock::now() + grace_ : this->deadline();
    for (int peer = 1; peer < control_.processes(); ++peer) {
      // A peer that misses its result fails, and is then named by the next collective.
      static_cast<void>(control_.send(peer, result_, handover));
    }
  } else {
    await_result(terms, deadline + 2 * grace_);
  }

  if (result_.front() == kFine) return;
  ++shared_failures_;
  if (result_.front() == kInputError) fail<InputError>("{}", body_of(result_));
  if (result_.front() == kSystemError) fail<SystemError>("{}", body_of(result_));
  control_.mark_broken();
  fail<PeerError>("{}", body_of(result_));
}

void Collective::await_result(std::string_view terms, Deadline deadline) {
  const auto hear = [&](Deadline until) {
    return wait_until(until, [&] { return control_.try_receive(0, result_, until); });
  };
  if (control_.send(0, reports_.front(), deadline) && hear(deadline)) {
    if (!has_kind(result_)) result_ = protocol_error(0);
    return;
  }
  // This withdraws the report. If process 0 is only late, it must not go on as though all were well. If it is itself
  // waiting for another, it now says which.
  const std::string withdrawal = silence(std::array{0}, terms);
  const Deadline last_chance = Clock::now() + grace_;
  if (!control_.send(0, withdrawal, last_chance) || !hear(last_chance) || !result_.starts_with(kPeerError)) {
    result_ = withdrawal;
  }
}

bool Collective::hear_from(int peer, Deadline deadline) {
  std::string& report = reports_[peer];
  if (!control_.try_receive(peer, report, deadline)) return false;
  if (!has_kind(report)) report = protocol_error(peer);
  return true;
}

bool Collective::hear_from_all(Deadline deadline) {
  bool is_withdrawn = false;
  for (int peer = 1; peer < control_.processes(); ++peer) {
    if (reports_[peer].empty() && !hear_from(peer, deadline)) continue;
    // A peer speaks again before the result only to say that it has given up, and that replaces its report.
    is_withdrawn |= hear_from(peer, deadline);
  }
  return is_withdrawn;
}

void Collective::collect(std::string_view terms, Fold fold, Deadline deadline) {
  for (std::string& report : std::span(reports_).subspan(1)) report.clear();
  Deadline next_round = Clock::now() + grace_ / 4;
  int awaited = 1;
  static_cast<void>(wait_until(deadline, [&] {
    while (awaited < control_.processes() && (!reports_[awaited].empty() || hear_from(awaited, deadline))) ++awaited;
    if (awaited == control_.processes()) return true;
    if (Clock::now() < next_round) return false;
    next_round = Clock::now() + grace_ / 4;
    return hear_from_all(deadline);
  }));
  static_cast<void>(hear_from_all(deadline));

  std::vector<int> silent;
  for (int peer = 1; peer < control_.processes(); ++peer) {
    if (reports_[peer].empty()) silent.push_back(peer);
  }
  if (!silent.empty()) {
    result_ = silence(silent, terms);
  } else if (const std::exception_ptr failure = failure_of([&] { decide(terms, fold); })) {
    result_ = encode(failure);
  }
}

void Collective::decide(std::string_view terms, Fold fold) {
  const auto worst = std::ranges::max_element(reports_, {}, [](const std::string& report) { return report.front(); });
  if (worst->front() != kFine) {
    result_ = *worst;
    if (std::ranges::count(reports_, result_) < std::ssize(reports_)) {
      result_.insert(1, control_.name_of(static_cast<int>(worst - reports_.begin())) + ": ");
    }
    return;
  }
  result_.assign(1, kFine);
  for (int process = 0; process < std::ssize(reports_); ++process) {
    std::string_view fields = body_of(reports_[process]);
    if (const std::string_view theirs = take_field(fields); theirs != terms) {
      result_ = disagreement(terms, theirs, process);
      return;
    }
    if (fold != nullptr) fold(result_, take_field(fields));
  }
}

std::string Collective::silence(std::span<const int> who, std::string_view terms) const {
  std::vector<std::string> names;
  for (const int process : who) names.push_back(control_.name_of(process));
  return fmt::format("{}no answer from {} within {} s, while {}", char{kPeerError}, fmt::join(names, ", "),
                     timeout_.count(), first_line(terms));
}

std::string Collective::protocol_error(int process) const {
  return fmt::format("{}{} sent a malformed control message", char{kPeerError}, control_.name_of(process));
}

std::string Collective::disagreement(std::string_view ours, std::string_view theirs, int process) const {
  while (first_line(ours) == first_line(theirs) && ours.find('\n') != std::string_view::npos &&
         theirs.find('\n') != std::string_view::npos) {
    ours.remove_prefix(ours.find('\n') + 1);
    theirs.remove_prefix(theirs.find('\n') + 1);
  }
  return fmt::format("{}processes disagree: {} has \"{}\", but {} has \"{}\"", char{kInputError}, control_.name_of(0),
                     first_line(ours), control_.name_of(process), first_line(theirs));
}

}  // namespace reshard
