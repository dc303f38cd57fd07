#include "memory.h"

#include <nanobind/ndarray.h>

#include "backends/cuda/gpu.h"

namespace reshard::python {

using namespace nb::literals;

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
          "buffer"_a, "array"_a.noconvert());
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
