#include "memory.h"

#include <algorithm>
#include <array>

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "api/staging/shard_swap.h"
#include "backends/devices/cuda/gpu.h"
#include "fingerprints.h"
#include "interface/support/hasher.h"
#include "interpreter.h"
#include "layout.h"

namespace reshard::python {

using namespace nb::literals;

std::vector<std::uint64_t> Addresses::samples() const {
  static constexpr std::size_t kBytes = 64;
  constexpr std::size_t kPrefetchDistance = 8;
  const auto parts_of = [](ConstMemory memory) {
    const std::size_t size = std::min(memory.size(), kBytes);
    return std::array{memory.first(size), memory.subspan((memory.size() - size) / 2 / kBytes * kBytes, size),
                      memory.last(size)};
  };
  std::vector<std::uint64_t> digests(readable_.size());
  for (std::size_t index = 0; index < digests.size(); ++index) {
    for (const ConstMemory part : parts_of(readable_[std::min(index + kPrefetchDistance, digests.size() - 1)])) {
      __builtin_prefetch(part.data());
    }
    const auto [first, middle, last] = parts_of(readable_[index]);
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
  nb::class_<ShardSwap>(module, "ShardSwap")
      .def(
          "__init__",
          [](ShardSwap* swap, nb::handle buffers, const Subset& only) {
            new (swap) ShardSwap(read_buffers(buffers), 0, only);
          },
          "buffers"_a, "only"_a.none())
      .def("ranges",
           [](const ShardSwap& swap) {
             nb::list ranges;
             for (const auto& [buffer, elements] : swap.ranges())
               ranges.append(nb::make_tuple(buffer, elements.begin, elements.end));
             return ranges;
           })
      .def_prop_ro("uses_deltas", &ShardSwap::uses_deltas)
      .def(
          "use_deltas",
          [](ShardSwap& swap, const Addresses& staged, std::optional<int> gpu) {
            swap.use_deltas(staged.readable(), gpu);
          },
          "staged"_a, "gpu"_a.none())
      .def(
          "compare", [](ShardSwap& swap, const Addresses& weights) { swap.compare(weights.readable()); }, "weights"_a,
          nb::call_guard<GilReleased>())
      .def(
          "check", [](ShardSwap& swap, const Addresses& live) { swap.check(live.writable()); }, "live"_a)
      .def(
          "write_changes",
          [](ShardSwap& swap, const Addresses& live, std::uintptr_t stream) {
            return swap.write_changes(live.writable(), stream_at(stream));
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
