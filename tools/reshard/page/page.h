// This makes the HTML page of `plan --html`.
#pragma once

#include <string>
#include <string_view>

#include "interface/support/json.h"
#include "resharder/plan/planner.h"

namespace reshard::cli {

/// page.html with its style and script, and "{{plan}}" where the data goes. The build defines it.
[[nodiscard]] std::string_view page_template();

/// Whether a file that begins with `start`, its first KiB, is such a page.
[[nodiscard]] bool is_page(std::string_view start);

/// One HTML page that needs nothing else. `plan` is what `plan --json` prints, with "config" and "placement".
[[nodiscard]] std::string make_page(const Planner& planner, Json plan);

}  // namespace reshard::cli
