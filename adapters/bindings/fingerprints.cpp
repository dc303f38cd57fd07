#include "fingerprints.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

namespace reshard::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

// A large model's objects have all left the cache since the last update, so they are asked for this far ahead.
constexpr std::size_t kAhead = 8;
// Where a TensorImpl points to its storage and its count of writes. They are only hints, and do no harm if wrong.
constexpr std::size_t kStorageWord = 2;
constexpr std::size_t kVersionWord = 5;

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

/// Digests a few words at a time, for which Hasher's calls would take longer than all the rest.
class Mixer {
 public:
  template <class... Words>
  Mixer& add(Words... words) {
    (mix(static_cast<std::uint64_t>(words)), ...);
    return *this;
  }

  [[nodiscard]] std::uint64_t digest() const { return state_; }

 private:
  void mix(std::uint64_t word) {
    state_ = (state_ ^ word) * 0x9E3779B97F4A7C15;
    state_ ^= state_ >> 32;
  }

  std::uint64_t state_ = 0x243F6A8885A308D3;
};

std::uintptr_t address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

std::span<PyObject*> items_of(const nb::list& list) { return {PySequence_Fast_ITEMS(list.ptr()), list.size()}; }

nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

/// What a call into Python gave, or None if it raised.
nb::object or_none(PyObject* result) {
  if (result != nullptr) return nb::steal(result);
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
  PyErr_Clear();
  return nb::none();
}

nb::object ask(nb::handle object, nb::handle method) {
  return or_none(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
}

std::uint64_t number_in(nb::handle object) { return object.is_none() ? 0 : nb::cast<std::uint64_t>(object); }

/// Whether a tensor's first field points to its TensorImpl, as it does in recent releases of PyTorch.
bool shows_state(nb::handle object) {
  const nb::object state = nb::getattr(object, "_cdata", nb::none());
  return nb::isinstance<nb::int_>(state) && Py_TYPE(object.ptr())->tp_basicsize > Py_ssize_t{sizeof(PyObject)} &&
         *reinterpret_cast<const std::uintptr_t*>(object.ptr() + 1) == nb::cast<std::uintptr_t>(state);
}

/// Calls `visit` with each index, until it returns true. Waiting for memory would take most of the time, so it asks
/// ahead for each object, then for its TensorImpl, and then for what the first words of that may point to.
template <typename Visit>
void for_each_tensor(const nb::list& tensors, Visit visit) {
  const std::span objects = items_of(tensors);
  const PyTypeObject* known = !objects.empty() && shows_state(objects.back()) ? Py_TYPE(objects.back()) : nullptr;
  const auto state_at = [&](std::size_t index) -> const void* const* {
    if (index >= objects.size() || Py_TYPE(objects[index]) != known) return nullptr;
    return *reinterpret_cast<const void* const* const*>(objects[index] + 1);
  };
  for (std::size_t index = 0; index < objects.size(); ++index) {
    if (index + kAhead < objects.size()) __builtin_prefetch(objects[index + kAhead] + 1);
    if (const void* const* state = state_at(index + kAhead / 2)) {
      for (const int word : {0, 8, 16, 21}) __builtin_prefetch(state + word);
    }
    if (const void* const* state = state_at(index + kAhead / 4)) {
      for (const char* storage = static_cast<const char*>(state[kStorageWord]); const int offset : {0, 64}) {
        __builtin_prefetch(storage + offset);
      }
      __builtin_prefetch(state[kVersionWord]);
    }
    if (visit(index, nb::handle(objects[index]))) return;
  }
}

/// Tells where tensors lie.
class Locator {
 public:
  explicit Locator(nb::handle tensor_type) : table_(table_of(tensor_type)), type_(nb::borrow(tensor_type)) {}

  /// A digest of its address, device, type, shape and strides, unless that cannot be had quickly.
  [[nodiscard]] std::optional<std::uint64_t> fingerprint(nb::handle object) const {
    if (table_ == nullptr || PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type_.ptr())) == 0) {
      return std::nullopt;
    }
    nb::dlpack::dltensor tensor;
    if (table_->view(object.ptr(), &tensor) != 0) {
      PyErr_Clear();
      return std::nullopt;
    }
    // DLPack does not show that a tensor is conjugated.
    if (tensor.dtype.code == static_cast<std::uint8_t>(nb::dlpack::dtype_code::Complex)) return std::nullopt;
    Mixer mixer;
    mixer.add(address_of(tensor.data), tensor.byte_offset, tensor.device.device_type, tensor.device.device_id,
              tensor.dtype.code, tensor.dtype.bits, tensor.ndim);
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      mixer.add(tensor.shape[axis], tensor.strides == nullptr ? 0 : tensor.strides[axis]);
    }
    return mixer.digest();
  }

  [[nodiscard]] std::uint64_t address(nb::handle object) const { return number_in(ask(object, data_ptr_)); }

 private:
  const ExchangeTable* table_;
  nb::object type_;
  nb::object data_ptr_ = interned("data_ptr");
};

/// Reads how often PyTorch has written tensors in place. It keeps no count for those made in inference mode.
class WriteCounter {
 public:
  std::uint64_t operator()(nb::handle tensor) {
    // Asking lets go of the GIL, but is far quicker than another exception.
    if (has_failed_ && ask(tensor, is_inference_).ptr() != Py_False) return 0;
    const nb::object count = or_none(PyObject_GetAttr(tensor.ptr(), version_.ptr()));
    has_failed_ |= count.is_none();
    return number_in(count);
  }

 private:
  nb::object version_ = interned("_version");
  nb::object is_inference_ = interned("is_inference");
  bool has_failed_ = false;
};

/// Some tensors as they were at one moment. It keeps their storages alive.
class TensorSnapshot {
 public:
  TensorSnapshot(nb::list tensors, nb::handle tensor_type, bool counts_writes)
      : tensors_(std::move(tensors)), locator_(tensor_type), counts_writes_(counts_writes) {
    const nb::object untyped_storage = interned("untyped_storage");
    const nb::object nbytes = interned("nbytes");
    marks_.reserve(tensors_.size());
    fingerprints_.reserve(tensors_.size());
    for_each_tensor(tensors_, [&](std::size_t, nb::handle tensor) {
      const std::optional<std::uint64_t> fingerprint = locator_.fingerprint(tensor);
      const nb::object storage = ask(tensor, untyped_storage);
      storages_.append(storage);
      marks_.push_back({fingerprint ? *fingerprint : locator_.address(tensor), counts_writes ? counter_(tensor) : 0});
      fingerprints_.push_back(fingerprint ? Mixer().add(*fingerprint, number_in(ask(storage, nbytes))).digest() : 0);
      return false;
    });
  }

  /// These cover the size of the storage too. Zero stands for none.
  [[nodiscard]] nb::bytes fingerprints() const { return packed(fingerprints_); }
  [[nodiscard]] nb::list storages() const { return storages_; }

  /// The first tensor that has moved or been written since, and whether it has moved.
  std::optional<std::pair<std::size_t, bool>> first_change() {
    std::optional<std::pair<std::size_t, bool>> change;
    for_each_tensor(tensors_, [&](std::size_t index, nb::handle tensor) {
      const Mark& mark = marks_.at(index);
      const std::optional<std::uint64_t> fingerprint = locator_.fingerprint(tensor);
      const bool has_moved = (fingerprint ? *fingerprint : locator_.address(tensor)) != mark.place;
      if (has_moved || (counts_writes_ && counter_(tensor) != mark.writes)) change.emplace(index, has_moved);
      return change.has_value();
    });
    return change;
  }

 private:
  struct Mark {
    std::uint64_t place;
    std::uint64_t writes;
  };

  nb::list tensors_;
  Locator locator_;
  WriteCounter counter_;
  bool counts_writes_;
  nb::list storages_;
  std::vector<Mark> marks_;
  std::vector<std::uint64_t> fingerprints_;
};

nb::list fingerprints(const nb::list& tensors, nb::handle tensor_type) {
  const Locator locator(tensor_type);
  nb::list found;
  for_each_tensor(tensors, [&](std::size_t, nb::handle tensor) {
    found.append(locator.fingerprint(tensor));
    return false;
  });
  return found;
}

nb::bytes write_counts(const nb::list& tensors) {
  WriteCounter counter;
  std::vector<std::uint64_t> counts(tensors.size());
  for_each_tensor(tensors, [&](std::size_t index, nb::handle tensor) {
    counts[index] = counter(tensor);
    return false;
  });
  return packed(counts);
}

/// In a walk that has come to `index` in steps of `stride`, asks ahead for a dict, and a little later for its entries.
/// GCC drops a call to a function that only prefetches, unless it is inlined.
[[gnu::always_inline]] inline void prefetch_dict(std::span<PyObject* const> dicts, std::size_t index,
                                                 std::size_t stride) {
  if (index + 2 * kAhead * stride >= dicts.size()) return;
  const auto* later = reinterpret_cast<const PyDictObject*>(dicts[index + 2 * kAhead * stride]);
  __builtin_prefetch(later);
  __builtin_prefetch(&later->ma_keys);
  PyObject* next = dicts[index + kAhead * stride];
  if (!PyDict_Check(next) || PyDict_GET_SIZE(next) == 0) return;
  const auto* entries = reinterpret_cast<const char*>(reinterpret_cast<const PyDictObject*>(next)->ma_keys);
  for (const int offset : {0, 64}) __builtin_prefetch(entries + offset);
}

template <typename Visit>
void for_each_entry(PyObject* dict, Visit visit) {
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t place = 0; PyDict_Next(dict, &place, &key, &value) != 0;) visit(key, value);
}

/// Tells which objects some dicts hold, without touching those objects as Python would.
std::uint64_t digest_of_values(const nb::list& dicts) {
  const std::span objects = items_of(dicts);
  Mixer mixer;
  for (std::size_t index = 0; index < objects.size(); ++index) {
    prefetch_dict(objects, index, 1);
    for_each_entry(objects[index], [&](PyObject*, PyObject* value) { mixer.add(address_of(value)); });
  }
  return mixer.digest();
}

/// Which children some modules have, and the names of their tensors. It keeps the modules alive, so that no other can
/// come to have the address of one.
class ModuleStructure {
 public:
  explicit ModuleStructure(nb::list modules) : modules_(std::move(modules)), tables_(find_tables()), last_(read()) {}

  /// Whether those are as at first. FSDP replaces tensors and reorders them in each forward pass, so neither counts.
  bool is_current() {
    const Digests now = read();
    // A table that its module has replaced has lost a reference. To ask every module would take three times as long.
    if (now.names != last_.names || (now.references != last_.references && !has_own_tables())) return false;
    last_ = now;
    return true;
  }

  /// A digest of which tensors they had at the last is_current() that was true.
  [[nodiscard]] std::uint64_t tensors() const { return last_.tensors; }

  /// For Python's collector, since a module may refer to its own Sender.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    const ModuleStructure& structure = *nb::inst_ptr<ModuleStructure>(self);
    Py_VISIT(structure.modules_.ptr());
    Py_VISIT(structure.tables_.ptr());
    return 0;
  }

 private:
  enum Table : std::uint8_t { kChildren, kParameters, kBuffers, kNotPersistent, kTables };

  struct Digests {
    std::uint64_t names;
    std::uint64_t references;
    std::uint64_t tensors;
  };

  [[nodiscard]] nb::list find_tables() const {
    const std::array names{interned("_modules"), interned("_parameters"), interned("_buffers"),
                           interned("_non_persistent_buffers_set")};
    nb::list tables;
    for (const nb::handle module : modules_) {
      for (const nb::object& name : names) tables.append(module.attr(name));
    }
    return tables;
  }

  [[nodiscard]] bool has_own_tables() const { return std::ranges::equal(items_of(tables_), items_of(find_tables())); }

  [[nodiscard]] Digests read() const {
    Mixer names;
    Mixer references;
    Mixer tensors;
    const std::span tables = items_of(tables_);
    for (std::size_t first = 0; first < tables.size(); first += kTables) {
      for (const Table kind : {kChildren, kParameters, kBuffers}) {
        prefetch_dict(tables, first + kind, kTables);
        PyObject* table = tables[first + kind];
        references.add(Py_REFCNT(table));
        if (!PyDict_Check(table) || PyDict_GET_SIZE(table) == 0) continue;
        std::uint64_t sum = 0;
        for_each_entry(table, [&](PyObject* key, PyObject* value) {
          if (value == Py_None) return;
          const bool is_left_out = kind == kBuffers && PySequence_Contains(tables[first + kNotPersistent], key) == 1;
          if (is_left_out) return;
          sum += Mixer().add(PyObject_Hash(key), kind == kChildren ? address_of(value) : 0).digest();
          tensors.add(address_of(value));
        });
        if (sum != 0) names.add(first + kind, sum);
      }
    }
    return {names.digest(), references.digest(), tensors.digest()};
  }

  nb::list modules_;
  nb::list tables_;
  Digests last_;
};

/// The value of each key in its dict, or None. It does not touch the values.
std::vector<PyObject*> values_of(const nb::list& dicts, const nb::list& keys) {
  std::vector<PyObject*> values(dicts.size());
  const std::span tables = items_of(dicts);
  for (std::size_t index = 0; index < values.size(); ++index) {
    prefetch_dict(tables, index, 1);
    PyObject* value = PyDict_GetItem(tables[index], items_of(keys)[index]);
    values[index] = value == nullptr ? Py_None : value;
  }
  return values;
}

nb::list look_up(const nb::list& dicts, const nb::list& keys) {
  const std::vector<PyObject*> values = values_of(dicts, keys);
  nb::list found;
  for (std::size_t index = 0; index < values.size(); ++index) {
    if (index + 2 * kAhead < values.size()) __builtin_prefetch(values[index + 2 * kAhead], 1);
    found.append(nb::handle(values[index]));
  }
  return found;
}

/// As look_up, with a DTensor's local tensor in its place. It gives up unless each DTensor has the very object in
/// `specs`, where other tensors have None, and all that it would give have one of `types`.
std::optional<nb::list> look_up_local(const nb::list& dicts, const nb::list& keys, const nb::list& specs,
                                      const nb::tuple& types) {
  const nb::object spec = interned("_spec");
  const nb::object local_tensor = interned("_local_tensor");
  const std::vector<PyObject*> values = values_of(dicts, keys);
  const std::span expected = items_of(specs);
  nb::list found;
  for (std::size_t index = 0; index < values.size(); ++index) {
    if (const std::size_t later = index + 2 * kAhead; later < values.size()) {
      for (const PyObject* object : {values[later], expected[later]}) __builtin_prefetch(object, 1);
    }
    nb::object tensor = nb::borrow(values[index]);
    if (expected[index] != Py_None) {
      if (or_none(PyObject_GetAttr(tensor.ptr(), spec.ptr())).ptr() != expected[index]) return std::nullopt;
      tensor = or_none(PyObject_GetAttr(tensor.ptr(), local_tensor.ptr()));
    }
    if (std::none_of(types.begin(), types.end(), [&](nb::handle type) { return tensor.type().is(type); }))
      return std::nullopt;
    found.append(tensor);
  }
  return found;
}

}  // namespace

void bind_fingerprints(nb::module_& module) {
  nb::class_<TensorSnapshot>(module, "TensorSnapshot")
      .def(nb::init<nb::list, nb::handle, bool>(), "tensors"_a, "tensor_type"_a, "counts_writes"_a)
      .def_prop_ro("fingerprints", &TensorSnapshot::fingerprints)
      .def_prop_ro("storages", &TensorSnapshot::storages)
      .def("first_change", &TensorSnapshot::first_change);
  static const std::array<PyType_Slot, 2> slots{
      {{Py_tp_traverse, reinterpret_cast<void*>(&ModuleStructure::traverse)}, {}}};
  nb::class_<ModuleStructure>(module, "ModuleStructure", nb::type_slots(slots.data()))
      .def(nb::init<nb::list>(), "modules"_a)
      .def("is_current", &ModuleStructure::is_current)
      .def_prop_ro("tensors", &ModuleStructure::tensors);
  module.def("fingerprints", &fingerprints, "tensors"_a, "tensor_type"_a);
  module.def("write_counts", &write_counts, "tensors"_a);
  module.def("digest_of_values", &digest_of_values, "dicts"_a);
  module.def("look_up", &look_up, "dicts"_a, "keys"_a);
  module.def("look_up_local", &look_up_local, "dicts"_a, "keys"_a, "specs"_a, "types"_a);
}

}  // namespace reshard::python
