#include "backends/transports/tcp/interfaces.h"

#include <array>
#include <memory>

#include <ifaddrs.h>
#include <netdb.h>

#include "interface/support/fail.h"

namespace reshard::tcp {

std::string address_of_interface(std::string_view name) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) fail_with_errno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, ::freeifaddrs);
  for (const ifaddrs* one = first; one != nullptr; one = one->ifa_next) {
    if (one->ifa_name != name || one->ifa_addr == nullptr) continue;
    const socklen_t size = one->ifa_addr->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    std::array<char, NI_MAXHOST> text{};
    if (::getnameinfo(one->ifa_addr, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0) {
      return text.data();
    }
  }
  fail("this host has no network interface \"{}\" with an IP address", name);
}

}  // namespace reshard::tcp
