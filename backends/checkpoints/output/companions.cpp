#include "backends/checkpoints/output/companions.h"

#include <algorithm>
#include <array>

#include "backends/checkpoints/common/contents.h"
#include "interface/support/fail.h"
#include "interface/support/file.h"
#include "interface/support/hasher.h"

namespace reshard::checkpoints {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kCopyStepBytes = std::int64_t{4} << 20;

/// Weights in any form, what describes them, and a trainer's state.
bool belongs_to_the_weights(std::string_view name) {
  constexpr std::array kEndings{".safetensors", ".bin", ".pt",      ".pth",  ".ckpt", ".distcp",    ".metadata",
                                ".gguf",        ".h5",  ".msgpack", ".onnx", ".ot",   ".index.json"};
  constexpr std::array kNames{
      "config.json",      "adapter_config.json",     "reshard.json",    "metadata.json",
      "fsdp_config.json", "transformer_config.json", "run_config.yaml", "latest_checkpointed_iteration.txt"};
  return name.starts_with('.') || std::ranges::find(kNames, name) != kNames.end() ||
         std::ranges::any_of(kEndings, [&](std::string_view ending) { return name.ends_with(ending); });
}

/// A checkpoint from a stranger could otherwise have any file of the user's copied into what the user then publishes.
void require_part_of_a_model(const fs::path& assets, const fs::path& name) {
  const fs::path real = fs::canonical(assets / name);
  const fs::path home = real.parent_path();
  const bool is_in_cache =
      home.filename() == "blobs" || home == fs::weakly_canonical(assets / "config.json").parent_path();
  const bool is_of_another_model =
      real.filename() == name.filename() && (is_usual_companion(name) || is_present(home / "config.json"));
  if (is_within(real, fs::canonical(assets)) || is_in_cache || is_of_another_model) return;
  fail("{} is a link to {}, which would be copied into the output; remove the link, or put a copy in its place",
       (assets / name).string(), real.string());
}

void add_small_files(const fs::path& assets, const fs::path& subfolder, const PathFilter& only,
                     std::vector<fs::path>& found) {
  for (const std::string& name : list_folder(assets / subfolder)) {
    if (only && !only(subfolder / name)) continue;
    const fs::path path = assets / subfolder / name;
    if (belongs_to_the_weights(name) || fs::is_directory(path) || InputFile(path).size() > kMaxCompanionBytes) continue;
    require_part_of_a_model(assets, subfolder / name);
    found.push_back(subfolder / name);
  }
}

}  // namespace

std::vector<fs::path> list_companions(const fs::path& assets, const PathFilter& only) {
  std::vector<fs::path> found;
  add_small_files(assets, {}, only, found);
  if (fs::is_directory(assets / kTemplatesFolder)) add_small_files(assets, kTemplatesFolder, only, found);
  return found;
}

void copy_companions(const fs::path& assets, const std::vector<fs::path>& companions, const Replacements& replacements,
                     const fs::path& folder) {
  for (const auto& [name, bytes] : replacements) {
    if (!bytes) continue;
    fs::create_directories((folder / name).parent_path());
    write_file(folder / name, *bytes);
  }
  for (const fs::path& name : companions) {
    if (replacements.contains(name)) continue;
    if (name.has_parent_path()) fs::create_directory(folder / name.parent_path());
    const InputFile input(assets / name);
    OutputFile output(folder / name);
    for (std::int64_t at = 0; at < input.size(); at += kCopyStepBytes) {
      const std::string bytes = input.read(at, std::min(kCopyStepBytes, input.size() - at));
      output.write(at, std::as_bytes(std::span(bytes)));
    }
    input.confirm();
    output.close();
  }
}

std::string digest_companions(const fs::path& folder, const std::vector<fs::path>& companions) {
  std::string digests;
  for (const fs::path& name : companions) {
    if (is_usual_companion(name)) continue;
    const InputFile input(folder / name);
    Hasher hasher;
    for (std::int64_t at = 0; at < std::min(input.size(), kMaxCompanionBytes); at += kCopyStepBytes) {
      hasher.add(input.read(at, std::min(kCopyStepBytes, input.size() - at)));
    }
    digests += fmt::format("{:016x};", hasher.add(name.native(), input.size()).digest());
  }
  return digests;
}

bool is_usual_companion(const fs::path& path) {
  constexpr std::array kNames{"added_tokens.json",
                              "chat_template.jinja",
                              "chat_template.json",
                              "generation_config.json",
                              "merges.txt",
                              "preprocessor_config.json",
                              "processor_config.json",
                              "sentencepiece.bpe.model",
                              "special_tokens_map.json",
                              "spiece.model",
                              "tekken.json",
                              "tiktoken.model",
                              "tokenizer.json",
                              "tokenizer.model",
                              "tokenizer_config.json",
                              "video_preprocessor_config.json",
                              "vocab.json",
                              "vocab.txt"};
  if (path.parent_path() == kTemplatesFolder) return path.extension() == ".jinja";
  return std::ranges::find(kNames, path.native()) != kNames.end();
}

}  // namespace reshard::checkpoints
