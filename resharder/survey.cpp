#include "resharder/survey.h"

#include "interface/digest.h"
#include "interface/geometry.h"
#include "interface/waiting.h"

namespace reshard {
namespace {

/// With the strides of `view`, so that the copies go in the order of its memory.
View nowhere_like(View view) {
  view.buffer = Copy::kNowhere;
  return view;
}

}  // namespace

Survey::Survey(const LocalRanks& local, const std::function<bool(const Item&)>& wanted, std::int64_t task_bytes) {
  TaskCutter cutter(tasks_, task_bytes);
  const auto open = [&](const Item& item, std::uint64_t key) {
    items_.push_back(item);
    tallies_.insert(tallies_.end(), 2, {key});
    return static_cast<std::int32_t>(tallies_.size() - 2);
  };
  for (const auto& [rank, buffers] : local.ranks()) {
    std::int32_t number = buffers.first_number;
    for (const Holding& holding : buffers.holdings) {
      const DType dtype = holding.row->label.dtype;
      for (const Part& part : holding.share->parts) {
        if (!wanted({rank, holding.index, &part})) continue;
        const Tensor& tensor = local.tables().tensors[holding.row->tensors[part.member]];
        const View view = view_of(number, dtype, part, part.box);
        cutter.add(0, part.box, view, nowhere_like(view),
                   {open({rank, holding.index, &part}, digest::key_of(tensor)), row_major(tensor.shape)});
      }
      if (!holding.share->padding.empty() && wanted({rank, holding.index})) {
        const std::int32_t tally = open({rank, holding.index}, 0);
        for (const Interval& range : holding.share->padding) {
          const View view = view_of(number, dtype, range);
          cutter.add(0, {range}, view, nowhere_like(view), {tally, view.strides});
          cutter.add(0, {range}, view_of(Copy::kZeros, dtype, range), nowhere_like(view), {tally + 1, view.strides});
        }
      }
      ++number;
    }
  }
  cutter.close();
}

std::size_t Survey::most_tallies(const LocalRanks& local) {
  std::size_t items = 0;
  for (const auto& [rank, buffers] : local.ranks()) {
    for (const Holding& holding : buffers.holdings) items += holding.share->parts.size() + 1;
  }
  return 2 * items;
}

void Survey::run(Device& device, std::span<const Location> buffers) {
  for (Tally& tally : tallies_) tally = {tally.key};
  {
    const DrainOnExit drain(device);
    for (std::size_t index = 0; index < tasks_.size() + Device::kEvents; ++index) {
      const auto event = static_cast<int>(index % Device::kEvents);
      for (Backoff backoff;
           index >= Device::kEvents && index - Device::kEvents < tasks_.size() && !device.finished(event);) {
        if (!device.help()) backoff.pause();
      }
      if (index < tasks_.size())
        device.launch({.copies = tasks_[index].copies, .buffers = buffers, .tallies = tallies_}, event);
    }
  }
  if (const std::exception_ptr failure = device.take_failure()) std::rethrow_exception(failure);
}

Digest Survey::digest_of(std::size_t item) const {
  Digest digest = tallies_[2 * item].digest;
  return digest -= tallies_[2 * item + 1].digest;
}

}  // namespace reshard
