#include "backends/files/companions.h"

#include <algorithm>
#include <array>

#include "backends/files/contents.h"
#include "interface/file.h"

namespace reshard::files {
namespace {

namespace fs = std::filesystem;

// The largest tokenizers have about 35 MB.
constexpr std::int64_t kMaxCompanionBytes = std::int64_t{128} << 20;
constexpr std::int64_t kCopyStepBytes = std::int64_t{4} << 20;

/// Weights in any form, what describes them, and a trainer's state.
bool belongs_to_the_weights(std::string_view name) {
  constexpr std::array kEndings{".safetensors", ".bin", ".pt",      ".pth",  ".ckpt", ".distcp",    ".metadata",
                                ".gguf",        ".h5",  ".msgpack", ".onnx", ".ot",   ".index.json"};
  constexpr std::array kNames{"config.json",
                              "reshard.json",
                              "metadata.json",
                              "fsdp_config.json",
                              "transformer_config.json",
                              "run_config.yaml",
                              "latest_checkpointed_iteration.txt"};
  return name.starts_with('.') || std::ranges::find(kNames, name) != kNames.end() ||
         std::ranges::any_of(kEndings, [&](std::string_view ending) { return name.ends_with(ending); });
}

void copy_small_files(const fs::path& from, const fs::path& to) {
  for (const std::string& name : list_folder(from)) {
    if (belongs_to_the_weights(name) || fs::is_directory(from / name)) continue;
    const InputFile input(from / name);
    if (input.size() > kMaxCompanionBytes) continue;
    OutputFile output(to / name);
    for (std::int64_t at = 0; at < input.size(); at += kCopyStepBytes) {
      const std::string bytes = input.read(at, std::min(kCopyStepBytes, input.size() - at));
      output.write(at, std::as_bytes(std::span(bytes)));
    }
    output.close();
  }
}

}  // namespace

void copy_companions(const fs::path& assets, const fs::path& folder) {
  copy_small_files(assets, folder);
  if (const fs::path templates = "additional_chat_templates"; fs::is_directory(assets / templates)) {
    fs::create_directory(folder / templates);
    copy_small_files(assets / templates, folder / templates);
  }
}

}  // namespace reshard::files
