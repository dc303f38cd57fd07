// A model's companions are its small files, such as the tokenizer, which an output gets copies of.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace reshard::checkpoints {

// The largest tokenizers have about 35 MB.
constexpr std::int64_t kMaxCompanionBytes = std::int64_t{128} << 20;

/// The bytes to write under each of these relative paths, in place of a copy. Nullopt leaves the file out.
using Replacements = std::map<std::filesystem::path, std::optional<std::string>>;

using PathFilter = std::function<bool(const std::filesystem::path&)>;

/// The tokenizer, processor, chat templates and the model's other small files in `assets`, by their relative paths.
/// Its config is not among them. Throws InputError for a link that leads to what may be no part of a model.
[[nodiscard]] std::vector<std::filesystem::path> list_companions(const std::filesystem::path& assets,
                                                                 const PathFilter& only = {});

void copy_companions(const std::filesystem::path& assets, const std::vector<std::filesystem::path>& companions,
                     const Replacements& replacements, const std::filesystem::path& folder);

/// A digest of the name and bytes of each that is not a usual companion, as text. Outputs store these.
[[nodiscard]] std::string digest_companions(const std::filesystem::path& folder,
                                            const std::vector<std::filesystem::path>& companions);

/// Whether transformers gives this relative path to a part of a tokenizer or a processor.
[[nodiscard]] bool is_usual_companion(const std::filesystem::path& path);

/// The one subfolder that has companions.
constexpr std::string_view kTemplatesFolder = "additional_chat_templates";

}  // namespace reshard::checkpoints
