#pragma once

#include <nanobind/stl/vector.h>

#include <reshard/sink.h>
#include <reshard/source.h>

#include "interpreter.h"
#include "memory.h"

// The C++ side of reshard._transfer.callbacks. Each is given its Python half for one call only, since a
// reference from here would close a cycle that Python cannot collect.

namespace reshard::python {

template <class Base>
class Endpoint : public Base {
 public:
  Endpoint(Interpreter& interpreter, Layout layout, int rank)
      : interpreter_(interpreter), layout_(std::move(layout)), rank_(rank) {}

  void attach(nb::handle port) { port_ = port; }

  [[nodiscard]] const Layout& layout() const override { return layout_; }
  [[nodiscard]] int rank() const override { return rank_; }

 protected:
  /// Calls `action` with the port.
  template <class Action>
  decltype(auto) call(Action action) const {
    return interpreter_.with_gil([&] { return action(port_); });
  }

  /// Calls a `method` of the port where a failure has nowhere to go.
  void notify(const char* method, auto... arguments) noexcept {
    interpreter_.notify(port_, [&] { port_.attr(method)(arguments...); });
  }

  [[nodiscard]] const Addresses& lend(Version version) {
    return *call([&](nb::handle port) { return nb::cast<const Addresses*>(port.attr("lend")(version)); });
  }

 private:
  Interpreter& interpreter_;
  Layout layout_;
  int rank_;
  nb::handle port_;
};

class PythonSource final : public Endpoint<ShardSource> {
 public:
  using Endpoint::Endpoint;

  [[nodiscard]] std::span<const ConstMemory> acquire(Version version) override { return lend(version).readable(); }
  void confirm() override {
    call([](nb::handle port) { port.attr("confirm")(); });
  }
  void release() noexcept override { notify("release"); }
};

class PythonSink final : public Endpoint<Sink> {
 public:
  using Endpoint::Endpoint;

  [[nodiscard]] std::span<const Memory> begin(Version version) override { return lend(version).writable(); }

  [[nodiscard]] Memory lend_for_groups(std::int64_t bytes) override {
    return call([&](nb::handle port) {
      const nb::object lent = port.attr("lend_for_groups")(bytes);
      return lent.is_none() ? Memory() : nb::cast<const Addresses&>(lent).writable().front();
    });
  }

  /// A group is the same in every update, so the port asks for its contents only if it has no views of them yet.
  void take(const TensorGroup& group) override {
    const auto contents = [&] {
      std::vector<std::size_t> indices;
      std::vector<std::ptrdiff_t> offsets;
      for (const TensorGroup::Entry& entry : group.entries) {
        indices.push_back(entry.index);
        offsets.push_back(entry.bytes.data() - group.flat.data());
      }
      return nb::make_tuple(tensor_over(group.flat, group.is_on_device ? group.device : std::nullopt, group.owner),
                            indices, offsets);
    };
    call([&](nb::handle port) {
      const std::size_t key = group.entries.front().index;
      if (!nb::cast<bool>(port.attr("knows")(key))) port.attr("learn")(*contents());
      port.attr("take")(key);
    });
  }

  [[nodiscard]] bool takes_on_device() const override {
    return call([](nb::handle port) { return !port.attr("gpu").is_none(); });
  }

  void commit(Version version) override {
    call([&](nb::handle port) { port.attr("commit")(version); });
  }
  void abort(Aftermath aftermath) noexcept override {
    notify("abort", aftermath == Aftermath::untouched ? "untouched" : "incomplete");
  }

  [[nodiscard]] bool has_weights() const override {
    return call([](nb::handle port) { return nb::cast<bool>(port.attr("has_weights")()); });
  }

  /// In fan-out, rank() counts through all the replicas, which would mean nothing to the user.
  void set_rank_name(std::string name) { rank_name_ = std::move(name); }
  [[nodiscard]] std::string rank_name() const override { return rank_name_; }

  /// An audit may run while another thread waits for an update, so it does not call back into Python.
  void show(std::span<const ConstMemory> weights) { shown_ = weights; }
  [[nodiscard]] std::span<const ConstMemory> weights() override { return shown_; }

 private:
  std::string rank_name_;
  std::span<const ConstMemory> shown_;
};

}  // namespace reshard::python
