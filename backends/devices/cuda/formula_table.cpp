#include "backends/devices/cuda/formula_table.h"

#include <utility>

#include "interface/layout/geometry.h"

namespace reshard::cuda {

FormulaTable::FormulaTable(const Gpu& gpu, std::span<const ComputedBuffer> computed, std::int64_t workspace_bytes,
                           std::int64_t most_bytes)
    : gpu_(gpu),
      first_buffer_(computed.data()),
      workspace_bytes_(workspace_bytes),
      stream_(gpu.make_stream()),
      done_(gpu.make_event()) {
  for (const ComputedBuffer& buffer : computed) amax_.count += std::ssize(buffer.formulas);
  const std::int64_t first_byte = round_up(workspace_bytes, alignof(PlacedFormula));
  host_ = gpu.allocate_pinned(first_byte + amax_.count * sizeof(PlacedFormula));
  if (std::ssize(host_.bytes) <= most_bytes) device_copy_ = gpu.allocate(host_.bytes.size());

  auto* next = reinterpret_cast<PlacedFormula*>(host_.bytes.data() + first_byte);
  amax_.formulas = on_gpu(next);
  amax_.workspace = address_of(host_.bytes.data());
  for (const ComputedBuffer& buffer : computed) {
    lists_.emplace_back(next, buffer.formulas.size());
    for (std::int64_t first = 0; const Formula& formula : buffer.formulas) {
      *next++ = {formula, 0, on_gpu(host_.bytes.data()), std::ssize(buffer.formulas), first, amax_.maxima};
      first += formula.rect.elements();
      if (buffer.has_codes()) amax_.maxima += static_cast<std::uint32_t>(formula.blocks.elements());
    }
  }
}

void FormulaTable::upload(Interval bytes) const {
  if (device_copy_.bytes.empty()) return;
  gpu_.copy(device_copy_.bytes.data() + bytes.begin, host_.bytes.subspan(bytes.begin, bytes.size()), stream_.get());
  gpu_.finish(stream_.get(), done_);
}

void FormulaTable::set_input(const ComputedBuffer& buffer, Address input) {
  for (PlacedFormula& placed : formulas_of(buffer)) {
    if (std::exchange(placed.buffer, input) != input) is_uploaded_ = false;
  }
}

void FormulaTable::upload_formulas() {
  if (!is_uploaded_) upload({workspace_bytes_, std::ssize(host_.bytes)});
  is_uploaded_ = true;
}

void FormulaTable::find_maxima() const {
  gpu_.launch(amax_, stream_.get());
  gpu_.finish(stream_.get(), done_);
}

Address FormulaTable::on_gpu(const void* on_host) const {
  const Allocation& read = device_copy_.bytes.empty() ? host_ : device_copy_;
  return address_of(read.bytes.data()) + (address_of(on_host) - address_of(host_.bytes.data()));
}

}  // namespace reshard::cuda
