#include "fingerprints.h"

#include <array>
#include <optional>
#include <span>
#include <vector>

#include <nanobind/ndarray.h>

#include "interface/hasher.h"

namespace reshard::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

// A large model's objects have all left the cache since the last update, so they are asked for this far ahead.
constexpr std::size_t kAhead = 8;

/// The start of DLPack's table of C functions, through which a library shows a tensor with no Python call and no
/// allocation. PyTorch has it from 2.10, but the headers that systems ship are older.
struct ExchangeTable {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  std::array<void*, 4> unused;
  int (*view)(void* object, nb::dlpack::dltensor* tensor);
};

const ExchangeTable* table_of(nb::handle tensor_type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  return table->major_version == 1 && table->view != nullptr ? table : nullptr;
}

std::optional<std::uint64_t> fingerprint(const ExchangeTable& table, nb::handle object) {
  nb::dlpack::dltensor tensor;
  if (table.view(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::array<std::int64_t, 6> fields{reinterpret_cast<std::intptr_t>(tensor.data),
                                           static_cast<std::int64_t>(tensor.byte_offset),
                                           tensor.device.device_type,
                                           tensor.device.device_id,
                                           tensor.dtype.code,
                                           tensor.dtype.bits};
  const std::span strides(tensor.strides, tensor.strides == nullptr ? 0 : tensor.ndim);
  return Hasher().add(fields, std::span(tensor.shape, tensor.ndim), strides).digest();
}

nb::list fingerprints(const nb::list& tensors, nb::handle tensor_type) {
  const ExchangeTable* table = table_of(tensor_type);
  const std::span objects(PySequence_Fast_ITEMS(tensors.ptr()), tensors.size());
  nb::list found;
  for (std::size_t index = 0; index < objects.size(); ++index) {
    if (index + kAhead < objects.size()) __builtin_prefetch(objects[index + kAhead]);
    const bool is_known =
        table != nullptr && PyObject_TypeCheck(objects[index], reinterpret_cast<PyTypeObject*>(tensor_type.ptr())) != 0;
    const std::optional<std::uint64_t> digest = is_known ? fingerprint(*table, objects[index]) : std::nullopt;
    found.append(digest ? nb::cast(*digest) : nb::none());
  }
  return found;
}

template <typename Visit>
void for_each_value(const nb::list& dicts, Visit visit) {
  const std::span objects(PySequence_Fast_ITEMS(dicts.ptr()), dicts.size());
  for (std::size_t index = 0; index < objects.size(); ++index) {
    if (index + kAhead < objects.size()) __builtin_prefetch(objects[index + kAhead]);
    PyObject* value = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(objects[index], &place, nullptr, &value) != 0;) visit(value);
  }
}

std::uint64_t digest_of_values(const nb::list& dicts) {
  std::vector<std::uintptr_t> values;
  for_each_value(dicts, [&](PyObject* value) { values.push_back(reinterpret_cast<std::uintptr_t>(value)); });
  return Hasher().add(values).digest();
}

std::size_t count_values(const nb::list& dicts) {
  std::size_t count = 0;
  for_each_value(dicts, [&](PyObject* value) { count += value == Py_None ? 0 : 1; });
  return count;
}

}  // namespace

void bind_fingerprints(nb::module_& module) {
  module.def("fingerprints", &fingerprints, "tensors"_a, "tensor_type"_a);
  module.def("digest_of_values", &digest_of_values, "dicts"_a);
  module.def("count_values", &count_values, "dicts"_a);
}

}  // namespace reshard::python
