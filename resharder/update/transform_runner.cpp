#include "resharder/update/transform_runner.h"

#include <algorithm>
#include <utility>

namespace reshard {

TransformRunner::TransformRunner(TransformPlan& plan, std::span<const Schedule> schedules, const Channels& channels,
                                 Device& device, Collective& collective)
    : plan_(plan),
      schedules_(schedules),
      device_(device),
      collective_(collective),
      emitter_(channels, device),
      workspace_(device.open_workspace(plan.workspace_bytes, plan.computed)),
      locations_(plan.workspace_number + 1),
      sizes_(locations_.size()) {
  for (ComputedBuffer& buffer : plan.computed) buffer.workspace = workspace_.data();
  locations_.back().address = workspace_.data();
  sizes_.back() = plan.workspace_bytes;
  for (const Schedule& schedule : schedules) {
    if (schedule.digest_plan) verifiers_.emplace_back(schedule);
  }
}

void TransformRunner::run(std::string_view terms, Version version, Binding sources) {
  unverified_ = nullptr;
  totals_ = {};
  std::ranges::copy(std::exchange(sources.buffers, locations_), locations_.begin());
  std::ranges::copy(std::exchange(sources.sizes, sizes_), sizes_.begin());
  device_.bind(sources);

  if (plan_.fetches_operands) {
    exchange(terms, version, 0);
    device_.upload_workspace({0, plan_.operand_bytes});
  }
  if (plan_.maxima) {
    device_.find_maxima(locations_);
    plan_.maxima->fill_cells(workspace_);
    exchange(terms, version, schedules_.size() - 1);
    plan_.maxima->set_multipliers(workspace_);
    device_.upload_workspace({plan_.operand_bytes, plan_.workspace_bytes});
  }
}

void TransformRunner::agree(std::string_view terms, const std::exception_ptr& failure) {
  const DigestVerifier* verifier = std::exchange(unverified_, nullptr);
  DigestVerifier::Residual residual = verifier != nullptr ? verifier->residual() : DigestVerifier::Residual();
  collective_.all_reduce(terms, failure, std::span(&residual, 1), collective_.deadline());
  if (verifier != nullptr && !residual.is_zero()) verifier->explain(collective_);
}

void TransformRunner::exchange(std::string_view terms, Version version, std::size_t index) {
  // No bucket may leave until every process is known to be in this update, and done with its own collectives.
  const Clock::time_point ready = Clock::now();
  agree(terms);
  totals_.waited += Clock::now() - ready;

  std::span<PartialDigest> partials;
  if (!verifiers_.empty()) {
    unverified_ = &verifiers_[index];
    unverified_->clear();
    partials = unverified_->partials();
  }
  const Deadline deadline = collective_.deadline();
  Emitter::Result result;
  const std::exception_ptr failure = failure_of([&] {
    result = emitter_.run(schedules_[index].passes, {version, locations_, partials, deadline});
  });
  // These throw. If a bucket was withheld, its sender gives the reason.
  if (failure) collective_.agree(terms, failure, deadline);
  if (!result.is_complete) agree(terms);
  totals_.traffic = totals_.traffic + result.traffic;
  totals_.waited += result.waited;
}

}  // namespace reshard
