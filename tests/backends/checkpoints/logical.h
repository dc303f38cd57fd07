#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "backends/checkpoints/checkpoint.h"

// Whole tensors, as the readers give them and as a safetensors file holds them, and edits to checkpoints.

namespace reshard::test {

struct Whole {
  std::string dtype;
  Shape shape;
  std::string bytes;

  bool operator==(const Whole&) const = default;
};

using Wholes = std::map<std::string, Whole>;

/// Puts a checkpoint's tensors together element by element, without the planner.
/// Throws std::logic_error if an element is missing, or if two copies of one differ.
[[nodiscard]] Wholes assemble(const std::filesystem::path& folder, const checkpoints::OpenOptions& options = {});

/// The `model.safetensors` of a folder, with none of the code under test.
[[nodiscard]] Wholes load_wholes(const std::filesystem::path& folder);
void save_wholes(const std::filesystem::path& folder, const Wholes& wholes);

/// The names of the tensors that only one side has, or that differ.
[[nodiscard]] std::string differences(const Wholes& got, const Wholes& wanted);
/// Unlike a check of empty(), a comparison with this prints the names when it fails.
constexpr const char* kSame = "";

/// A zip archive as PyTorch saves it with its checksums off, so that it can be edited. Other bytes stay as they are.
[[nodiscard]] std::string without_checksums(std::string archive);

/// Applies a JSON merge patch, in which null removes a key.
void patch_json(const std::filesystem::path& path, std::string_view patch);
/// Replaces each `from` in a file. Throws std::logic_error if there is none.
void replace_in(const std::filesystem::path& path, std::string_view from, std::string_view to);

/// Why StoredModel refuses `folder`, with the folder's own path left out.
[[nodiscard]] std::string refusal(const std::filesystem::path& folder, const checkpoints::OpenOptions& options = {});

}  // namespace reshard::test
