#include "memory.h"

#include <algorithm>
#include <array>

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include "api/sparse_delta.h"
#include "backends/devices/cuda/gpu.h"
#include "fingerprints.h"
#include "interface/support/hasher.h"
#include "interpreter.h"

namespace reshard::python {

using namespace nb::literals;

std::vector<std::uint64_t> Addresses::samples() const {
  static constexpr std::size_t kBytes = 64;
  constexpr std::size_t kAhead = 8;
  const auto slices_of = [](ConstMemory memory) {
    const std::size_t size = std::min(memory.size(), kBytes);
    return std::array{memory.first(size), memory.subspan((memory.size() - size) / 2 / kBytes * kBytes, size),
                      memory.last(size)};
  };
  std::vector<std::uint64_t> digests(readable_.size());
  for (std::size_t index = 0; index < digests.size(); ++index) {
    for (const ConstMemory part : slices_of(readable_[std::min(index + kAhead, digests.size() - 1)])) {
      __builtin_prefetch(part.data());
    }
    const auto [first, middle, last] = slices_of(readable_[index]);
    digests[index] = Hasher().add(first, middle, last).digest();
  }
  return digests;
}

nb::object tensor_over(ConstMemory bytes, std::optional<int> gpu, std::shared_ptr<const void> owner) {
  using Owner = std::shared_ptr<const void>;
  const nb::capsule keeper(new Owner(std::move(owner)), [](void* kept) noexcept { delete static_cast<Owner*>(kept); });
  // PyTorch has no read-only tensors.
  void* data = const_cast<std::byte*>(bytes.data());
  return nb::cast(nb::ndarray<nb::pytorch, std::uint8_t, nb::ndim<1>>(
      data, {bytes.size()}, keeper, {}, nb::dtype<std::uint8_t>(),
      gpu ? nb::device::cuda::value : nb::device::cpu::value, gpu.value_or(0)));
}

void bind_memory(nb::module_& module) {
  nb::class_<Addresses>(module, "Addresses")
      .def(nb::init<std::size_t>(), "buffers"_a)
      .def(
          "set",
          [](Addresses& addresses, std::size_t buffer, const nb::ndarray<nb::c_contig>& array) {
            addresses.set(buffer, {static_cast<std::byte*>(array.data()), array.nbytes()});
          },
          // A converted array would be a copy.
          "buffer"_a, "array"_a.noconvert())
      .def("samples", [](const Addresses& addresses) { return packed(addresses.samples()); });
  nb::class_<SparseDelta>(module, "Patch")
      .def(
          "__init__",
          [](SparseDelta* patch, const Addresses& staged, std::optional<int> gpu) {
            new (patch) SparseDelta({staged.readable().begin(), staged.readable().end()}, gpu);
          },
          "staged"_a, "gpu"_a.none())
      .def(
          "find", [](SparseDelta& patch, const Addresses& live) { patch.find(live.readable()); }, "live"_a,
          nb::call_guard<GilReleased>())
      .def("clear", &SparseDelta::clear)
      .def(
          "apply",
          [](SparseDelta& patch, const Addresses& live, std::uintptr_t stream) {
            return patch.apply(live.writable(), reinterpret_cast<Stream>(stream));  // NOLINT(*-no-int-to-ptr)
          },
          "live"_a, "stream"_a, nb::call_guard<GilReleased>());
  module.def(
      "is_mapped",
      [](int gpu, std::uintptr_t address) {
        const auto* first = reinterpret_cast<const std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
        return cuda::open_gpu(gpu).region_of(first).kind != cuda::Region::Kind::unknown;
      },
      "gpu"_a, "address"_a);
  module.def(
      "new_stream",
      [](int gpu) {
        // Never destroyed, since PyTorch's allocator remembers every stream that it has served.
        static auto& kept = *new std::vector<cuda::OwnedStream>;
        return reinterpret_cast<std::uintptr_t>(kept.emplace_back(cuda::open_gpu(gpu).make_stream()).get());
      },
      "gpu"_a);
}

}  // namespace reshard::python
