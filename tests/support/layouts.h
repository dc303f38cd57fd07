#pragma once

#include <string>

#include <reshard/spec.h>

#include "support/fixture.h"

// Short ways to write layouts down.

namespace reshard::test {

/// A buffer with all of `tensor`.
[[nodiscard]] Buffer all_of(const Tensor& tensor, DType dtype = DType::f32, Delivery delivery = Delivery::shards);
/// A buffer with some rows of `tensor`.
[[nodiscard]] Buffer rows_of(const Tensor& tensor, Interval rows, DType dtype = DType::f32);

/// The config of one of the models in tests/data, with the keys of the JSON object `changes` set, or removed if null.
[[nodiscard]] std::string config_of(const std::string& model, const std::string& changes = "{}");
[[nodiscard]] Layout layout_of(const std::string& spec, const std::string& config, const SpecOptions& options = {});

/// Throws if the rank has no such buffer.
[[nodiscard]] Buffer buffer_of(const Layout& layout, int rank, const std::string& name);

}  // namespace reshard::test
