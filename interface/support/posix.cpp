#include "interface/support/posix.h"

#include <sys/mman.h>
#include <unistd.h>

#include "interface/support/fail.h"

namespace reshard {

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

Mapping::Mapping(int file, std::size_t size, int protection, int flags, std::string_view name) {
  if (size == 0) return;
  void* address = ::mmap(nullptr, size, protection, flags, file, 0);
  if (address == MAP_FAILED) fail_with_errno("cannot map {} bytes of {}", size, name);
  bytes_ = {static_cast<std::byte*>(address), size};
}

Mapping::~Mapping() {
  if (!bytes_.empty()) ::munmap(bytes_.data(), bytes_.size());
}

Mapping Mapping::anonymous(std::size_t size) {
  return {-1, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, "memory"};
}

Mapping Mapping::of(const Descriptor& file, std::size_t size, Access access, std::string_view name) {
  return {file.get(), size, access == Access::write ? PROT_READ | PROT_WRITE : PROT_READ, MAP_SHARED, name};
}

Allocation allocate_on_host(std::size_t bytes) {
  const auto mapping = std::make_shared<Mapping>(Mapping::anonymous(bytes));
  return {mapping->bytes(), mapping};
}

}  // namespace reshard
