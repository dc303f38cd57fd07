#pragma once

#include <span>

#include <reshard/layout.h>

namespace reshard::hf {

/// The hf layout has one rank that holds each of `tensors` whole, in `types`. They keep their order, except that those
/// which engines' loaders must see together are made neighbours, and are delivered as one group.
[[nodiscard]] Layout layout(std::span<const Tensor> tensors, std::span<const DType> types, Delivery delivery);

}  // namespace reshard::hf
