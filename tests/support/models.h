#pragma once

#include <filesystem>
#include <string>

// These help to read the test models, which tests/data/README.md describes.

namespace reshard::test {

/// Models that serve only to test the readers and Megatron lie among the checkpoints.
[[nodiscard]] std::filesystem::path model_folder(const std::string& model);

/// Adds to the BF16 value at `element`. It does not round, since the models' norms were chosen to need none.
void add_to_bf16(void* element, float addend);

}  // namespace reshard::test
