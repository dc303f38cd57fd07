#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "backends/models/families.h"

// This reads the format of docs/families.md.

namespace reshard {

/// The text of families.json.
[[nodiscard]] std::string_view built_in_family_file();

enum class Author : std::uint8_t { reshard, user };

/// Adds the families of `text` to `table`, in place of any with the same model_type. Throws InputError.
void read_family_file(std::string_view text, Author author, std::vector<Family>& table);

}  // namespace reshard
