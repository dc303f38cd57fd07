#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <nanobind/nanobind.h>

#include <reshard/sink.h>

// Memory passes between Python and C++ through DLPack, so nothing here links to PyTorch.

namespace reshard::python {

namespace nb = nanobind;

/// Where each of a rank's buffers lies. It keeps no tensor alive, or else it would keep a trainer from offloading them.
class Addresses {
 public:
  explicit Addresses(std::size_t buffers) : writable_(buffers), readable_(buffers) {}

  void set(std::size_t buffer, Memory memory) { readable_.at(buffer) = writable_.at(buffer) = memory; }

  [[nodiscard]] std::span<const Memory> writable() const { return writable_; }
  [[nodiscard]] std::span<const ConstMemory> readable() const { return readable_; }

  /// A digest of a few bytes from the start, the middle and the end of each buffer. All must be on the host.
  [[nodiscard]] std::vector<std::uint64_t> samples() const;

 private:
  std::vector<Memory> writable_;
  std::vector<ConstMemory> readable_;
};

/// A torch.uint8 tensor over `bytes`, which are on `gpu` or else on the host. It keeps `owner` alive.
[[nodiscard]] nb::object tensor_over(ConstMemory bytes, std::optional<int> gpu, std::shared_ptr<const void> owner);

[[nodiscard]] inline Stream stream_at(std::uintptr_t handle) {
  return reinterpret_cast<Stream>(handle);  // NOLINT(performance-no-int-to-ptr)
}

void bind_memory(nb::module_& module);

}  // namespace reshard::python
