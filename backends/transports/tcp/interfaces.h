#pragma once

#include <string>
#include <string_view>

namespace reshard::tcp {

/// The first IP address of the network interface `name`, such as "eth0". Throws InputError if it has none.
[[nodiscard]] std::string address_of_interface(std::string_view name);

}  // namespace reshard::tcp
