#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

// These own the operating system's resources.

namespace reshard {

/// A file descriptor; -1 is none.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.disown()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }
  [[nodiscard]] int disown() { return std::exchange(number_, -1); }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

/// Mapped pages. Each factory throws SystemError, and maps nothing for a size of 0.
class Mapping {
 public:
  enum class Access { read, write };

  Mapping() = default;
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  /// Private pages of zeros.
  [[nodiscard]] static Mapping anonymous(std::size_t size);
  /// The first `size` bytes of a file, which errors call `name`. It may be closed afterwards.
  [[nodiscard]] static Mapping of(const Descriptor& file, std::size_t size, Access access, std::string_view name);

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

 private:
  Mapping(int file, std::size_t size, int protection, int flags, std::string_view name);

  std::span<std::byte> bytes_;
};

/// Memory that lasts as long as some copy of `owner`.
struct Allocation {
  std::span<std::byte> bytes;
  std::shared_ptr<void> owner;
};

/// Mapping::anonymous(), for several owners.
[[nodiscard]] Allocation allocate_on_host(std::size_t bytes);

/// Calls `open` for a socket, or -1, and returns that with its `errno`. No process that is forked from now on has
/// the socket: it finds /dev/null under that number. So a port is freed, and a peer sees the end, when this process
/// dies. Forks wait for `open`. The socket is closed like any other.
int keep_from_forks(const std::function<int()>& open);

}  // namespace reshard
