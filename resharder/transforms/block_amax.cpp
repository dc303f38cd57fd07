#include "resharder/transforms/block_amax.h"

#include "interface/support/fail.h"

namespace reshard::transforms {
namespace {

constexpr std::uint16_t kInfinity = 0x7f80;
constexpr std::int64_t kMaximumBytes = sizeof(std::uint16_t);

}  // namespace

std::int64_t BlockAmax::add(const FormulaView& view, std::string name) {
  const Rect& blocks = view.formula().blocks;
  const std::int64_t maxima = workspace_.reserve(blocks.elements() * kMaximumBytes).begin;
  jobs_.push_back({view, std::move(name), maxima});
  const auto number = static_cast<std::int32_t>(jobs_.size());
  for (std::int64_t first = 0; first < blocks.elements(); first += blocks.columns.size()) {
    copies_.push_back({{first * kMaximumBytes, 0, kMaximumBytes, number, DType::bf16},
                       {maxima + first * kMaximumBytes, 0, kMaximumBytes, 0, DType::bf16},
                       1,
                       static_cast<std::int32_t>(blocks.columns.size())});
  }
  return maxima;
}

void BlockAmax::close() {
  placed_ = workspace_.reserve_for_gpu<PlacedFormula>(std::ssize(jobs_));
  buffers_.emplace_back();
  for (std::size_t job = 0; job < jobs_.size(); ++job) buffers_.push_back({nullptr, this, job});
  if (!jobs_.empty()) cpu_ = std::make_unique<CpuDevice>(threads_);
}

void BlockAmax::run() {
  if (!std::ranges::all_of(jobs_, &FormulaView::is_on_gpu, &Job::view)) run_on_cpu();
  run_on_gpu();
  for (const Job& job : jobs_) require_finite(job);
}

void BlockAmax::run_on_gpu() const {
  std::int64_t count = 0;
  std::int64_t blocks = 0;
  for (const Job& job : jobs_) {
    if (!job.view.is_on_gpu()) continue;
    PlacedFormula& placed = workspace_.at<PlacedFormula>(placed_)[count++] = job.view.placed(blocks);
    placed.maxima = reinterpret_cast<std::uint64_t>(workspace_.at<std::byte>(job.maxima));
    blocks += placed.formula.blocks.elements();
  }
  if (count == 0) return;
  workspace_.at<PlacedFormula>(placed_)->count = count;
  workspace_.gpu_device()->publish({placed_, placed_ + count * std::int64_t{sizeof(PlacedFormula)}});
  workspace_.gpu_device()->find_maxima(workspace_.on_gpu<PlacedFormula>(placed_), blocks);
}

void BlockAmax::run_on_cpu() {
  buffers_.front().address = workspace_.at<std::byte>(0);
  for (int event = 0; event < Device::kEvents; ++event) {
    const Interval some = chunk({0, std::ssize(copies_)}, Device::kEvents, event);
    if (some.size() > 0) cpu_->launch({std::span(copies_).subspan(some.begin, some.size()), buffers_}, event);
  }
  cpu_->drain();
  if (const std::exception_ptr failure = cpu_->take_failure()) std::rethrow_exception(failure);
}

void BlockAmax::require_finite(const Job& job) const {
  const Rect& blocks = job.view.formula().blocks;
  const std::span maxima(workspace_.at<const std::uint16_t>(job.maxima), blocks.elements());
  const auto found = std::ranges::find_if(maxima, [](std::uint16_t largest) { return largest >= kInfinity; });
  if (found == maxima.end()) return;
  const std::int64_t row = blocks.rows.begin + (found - maxima.begin()) / blocks.columns.size();
  const std::int64_t column = blocks.columns.begin + (found - maxima.begin()) % blocks.columns.size();
  fail("{} cannot be quantised: it has {} within {}", job.name, *found == kInfinity ? "an infinity" : "a NaN",
       to_string(job.view.part_in({{row, row + 1}, {column, column + 1}}).box()));
}

const Layout& BlockAmax::layout() const { fail<SystemError>("the maxima of blocks have no layout"); }

void BlockAmax::read(std::size_t buffer, std::int64_t offset, std::span<std::byte> into) const {
  const FormulaView& view = jobs_[buffer].view;
  if (view.is_on_gpu()) return;
  const Rect& blocks = view.formula().blocks;
  view.find_maxima(blocks.rows.begin + offset / kMaximumBytes / blocks.columns.size(), blocks.columns,
                   reinterpret_cast<std::uint16_t*>(into.data()));
}

}  // namespace reshard::transforms
