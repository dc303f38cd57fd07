// This finds the weights in a folder of any format, and gives them as a layout and its sources.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backends/checkpoints/common/contents.h"
#include "backends/models/config.h"
#include "interface/readable_source.h"

namespace reshard::checkpoints {

/// Some models are published in two forms, as Qwen3.5 is with stacked and with separate experts. This says which
/// checkpoints keep theirs. The others get the one that live trainers send, and that digests are of.
enum class KeptForm : std::uint8_t {
  none,
  published,  ///< Those in the hub's own formats.
  any,        ///< Also a trainer's, even of an unknown architecture.
};

struct OpenOptions {
  std::optional<std::filesystem::path> config = {};  ///< In place of the checkpoint's own config.json.
  /// Shell patterns for the hub names of tensors to leave out. Each must match something.
  std::vector<std::string> exclude = {};
  /// Old and new prefixes of hub names, for what `exclude` leaves. The first that fits applies; each must apply.
  std::vector<std::pair<std::string, std::string>> rename = {};
  bool exclude_must_match = true;                  ///< Off where the same patterns serve for two checkpoints.
  std::optional<std::filesystem::path> lora = {};  ///< The folder of a PEFT adapter, which becomes one more rank.
  KeptForm keep = KeptForm::none;
  std::span<const Tensor> like = {};  ///< The tensors of a model whose form it is to get, unless it keeps its own.
};

/// A checkpoint of any format that reshard reads, under hub names. Its tensors stay on disk until they are read.
struct Checkpoint {
  std::filesystem::path folder;  ///< That of the weights, which may lie below the one that was named.
  std::string format;
  Config config;
  std::filesystem::path assets;  ///< The folder with the tokenizer and the model's other small files.
  Layout layout;
  std::vector<std::vector<Place>> places;  ///< Of each rank's buffers.
  std::set<std::string> excluded = {};     ///< The names that OpenOptions::exclude dropped.
  std::set<std::string> adapter = {};      ///< The tensors of OpenOptions::lora that are to be merged into others.

  /// Recognises the format from what the folder holds. Throws InputError, naming the file at fault.
  [[nodiscard]] static Checkpoint open(const std::filesystem::path& folder, const OpenOptions& options = {});

  /// One rank of `layout`. It keeps its files open, and may outlive the checkpoint.
  [[nodiscard]] std::unique_ptr<ReadableSource> source(int rank) const;

  [[nodiscard]] std::vector<const InputFile*> files() const;
  /// InputFile::confirm() of every file. An update does that for the sources that it has read.
  void confirm() const;
};

}  // namespace reshard::checkpoints
