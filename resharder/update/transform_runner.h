#pragma once

#include <span>
#include <vector>

#include "resharder/collective/collective.h"
#include "resharder/digest/verifier.h"
#include "resharder/transforms/transform_plan.h"
#include "resharder/update/emitter.h"

namespace reshard {

/// Fills the workspace in each update, so that the computed buffers can be read. In turn, as far as the plan has them:
///
///     agree, exchange the operands; find the blocks' maxima, agree, exchange those, set the multipliers
///
/// It uses the connection's own device and channels. Each exchange costs one agreement, which also verifies the
/// exchange before it. So a value that cannot be quantised is found before any sink has begun.
class TransformRunner {
 public:
  /// `schedules` are those of the plan's exchanges in this process. Keeps references to all.
  TransformRunner(TransformPlan& plan, std::span<const Schedule> schedules, const Channels& channels, Device& device,
                  Collective& collective);

  [[nodiscard]] const TransformPlan& plan() const { return plan_; }

  /// Collective. `sources` is for the source's buffers, which have been acquired. It may throw in this process alone,
  /// and the others then learn of that in their next agreement.
  void run(std::string_view terms, Version version, Binding sources);
  /// Collective, after that. As Collective::agree(), and it throws if the last exchange did not arrive as it was sent.
  void agree(std::string_view terms, const std::exception_ptr& failure = nullptr);

  /// Of the exchanges since run() was called.
  [[nodiscard]] const Emitter::Result& totals() const { return totals_; }

 private:
  void exchange(std::string_view terms, Version version, std::size_t index);

  const TransformPlan& plan_;
  std::span<const Schedule> schedules_;
  Device& device_;
  Collective& collective_;
  Emitter emitter_;
  Memory workspace_;
  std::vector<Location> locations_;  ///< The source's buffers, and then the workspace.
  std::vector<std::int64_t> sizes_;
  std::vector<DigestVerifier> verifiers_;  ///< One for each exchange, unless the digest is off.
  DigestVerifier* unverified_ = nullptr;
  Emitter::Result totals_;
};

}  // namespace reshard
