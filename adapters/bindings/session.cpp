#include "session.h"

#include <deque>
#include <map>
#include <mutex>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <reshard/connection.h>

#include "api/connect/assembly.h"
#include "backends/transports/tcp/tcp_control_plane.h"
#include "backends/transports/tcp/tcp_transport.h"
#include "endpoints.h"
#include "interface/support/host.h"
#include "interface/support/posix.h"
#include "layout.h"

namespace reshard::python {
namespace {

using namespace nb::literals;

/// Ranks of one side, with the whole side's layout.
using Ranks = std::vector<std::pair<Layout, int>>;

Options read_options(nb::handle options, std::optional<int> gpu) {
  const std::map<std::string, TransportChoice> transports{{"automatic", TransportChoice::automatic},
                                                          {"shared_memory", TransportChoice::shared_memory},
                                                          {"network", TransportChoice::network},
                                                          {"nccl", TransportChoice::nccl}};
  Options read{.bucket_bytes = nb::cast<std::optional<std::int64_t>>(options.attr("bucket_bytes")),
               .transport = transports.at(nb::cast<std::string>(options.attr("transport"))),
               .threads = nb::cast<std::optional<int>>(options.attr("threads")),
               .timeout = Seconds(nb::cast<double>(options.attr("timeout"))),
               .only = nb::cast<std::optional<std::vector<std::string>>>(options.attr("only")),
               .digest = nb::cast<bool>(options.attr("digest")),
               .compare_replicas = nb::cast<bool>(options.attr("compare_replicas")),
               .delta = nb::cast<bool>(options.attr("delta"))};
  read.group_bytes = nb::cast<std::optional<std::int64_t>>(options.attr("group_bytes")).value_or(read.group_bytes);
  read.power_of_two_scales = nb::cast<bool>(options.attr("power_of_two_scales"));
  read.device = gpu;
  read.device_bytes = nb::cast<std::optional<std::int64_t>>(options.attr("device_bytes")).value_or(read.device_bytes);
  read.keep_device_memory = nb::cast<bool>(options.attr("keep_device_memory"));
  return read;
}

nb::object fields_of(const Report& report) {
  return nb::handle(&PyDict_Type)("prepare"_a = report.prepare.count(), "stream"_a = report.stream.count(),
                                  "commit"_a = report.commit.count(), "pause"_a = report.pause.count(),
                                  "slowest"_a = report.slowest_process, "lag"_a = report.lag.count(),
                                  "bytes_sent"_a = report.bytes_sent, "bytes_received"_a = report.bytes_received,
                                  "buckets_sent"_a = report.buckets_sent, "working_bytes"_a = report.working_bytes,
                                  "device_bytes"_a = report.device_bytes,
                                  "digest"_a = report.digest ? std::optional(to_string(*report.digest)) : std::nullopt);
}

/// Every method but interrupt() and audit() is for one thread at a time, and releases the GIL while it waits or works.
class Session {
 public:
  /// Takes the sockets over.
  Session(int process, std::vector<std::string> names, const std::vector<int>& descriptors, double timeout)
      : timeout_(timeout),
        plane_(std::make_shared<tcp::TcpControlPlane>(
            process, std::move(names), std::vector<Descriptor>(descriptors.begin(), descriptors.end()), hooks())),
        collective_(*plane_, timeout_) {}
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  /// A forked process has none of the connection's threads, and would wait for them for ever.
  ~Session() {
    if (::getpid() != owner_) std::ignore = connection_.release();
  }

  /// Calls `contribute` on every process, and returns the texts that it gave. A failure anywhere is raised everywhere.
  /// A `timeout` replaces the session's until all have come. Process 0 must have the shortest.
  nb::list gather(std::string_view doing, nb::handle contribute, std::optional<double> timeout) {
    std::string text;
    interpreter_.without_gil([&] {
      Collective(*plane_, timeout ? Seconds(*timeout) : timeout_).run_all(doing, [&] {
        interpreter_.with_gil([&] { text = nb::cast<std::string>(contribute()); });
      });
    });
    return share(doing, text);
  }

  /// The same in half the messages, for a text that is at hand.
  nb::list share(std::string_view doing, std::string_view text) {
    nb::list texts;
    for (const std::string& one : interpreter_.without_gil([&] { return collective_.all_gather(doing, text); })) {
      texts.append(decoded(one));
    }
    return texts;
  }

  /// `describe` gives the buffers of each of a side's ranks that are here. Returns the JSON of the side's layout.
  nb::object assemble(std::string_view doing, nb::handle describe) {
    return decoded(interpreter_.without_gil([&] {
      std::map<int, Layout> own;
      collective_.run_all(doing, [&] {
        interpreter_.with_gil([&] {
          const auto ranks = nb::cast<nb::dict>(describe());
          for (const auto [rank, buffers] : ranks) own.emplace(nb::cast<int>(rank), read_buffers(buffers));
        });
      });
      return assemble_layout(collective_, own);
    }));
  }

  /// Returns the connection's warnings.
  nb::list connect(const Ranks& sources, const Ranks& sinks, const nb::list& sink_ports, nb::handle python_options,
                   std::optional<int> gpu, std::vector<std::string> frozen) {
    Options options = read_options(python_options, gpu);
    options.frozen = std::move(frozen);
    network_ = nullptr;
    std::vector<ShardSource*> source_list;
    std::vector<Sink*> sink_list;
    for (const auto& [layout, rank] : sources)
      source_list.push_back(&sources_.emplace_back(interpreter_, layout, rank));
    for (const auto& [layout, rank] : sinks) sink_list.push_back(&sinks_.emplace_back(interpreter_, layout, rank));
    for (std::size_t index = 0; index < sinks_.size(); ++index) {
      sinks_[index].attach(sink_ports[index]);
      sinks_[index].set_rank_name(nb::cast<std::string>(sink_ports[index].attr("rank_name")));
    }
    interpreter_.without_gil([&] {
      const std::scoped_lock lock(connection_mutex_);
      connection_ = std::make_unique<Connection>(group_over(plane_), source_list, sink_list, options);
    });
    nb::list warnings;
    for (const std::string& warning : connected().warnings()) warnings.append(decoded(warning));
    return warnings;
  }

  [[nodiscard]] std::set<std::string> transports() { return connected().transports(); }

  /// After connect(): the processes that this one needs a socket to.
  [[nodiscard]] std::vector<int> network_peers() const { return network_ ? network_->peers() : std::vector<int>(); }

  /// Takes those sockets over, in that order.
  void start_network(const std::vector<int>& descriptors) {
    std::vector<Descriptor> sockets(descriptors.begin(), descriptors.end());
    if (network_ != nullptr) network_->start(std::move(sockets));
  }

  /// Lets go of what connect() has made, which can then be called again.
  void disconnect() {
    const std::scoped_lock lock(connection_mutex_);
    connection_.reset();
    committed_.reset();
    sources_.clear();
    sinks_.clear();
    network_ = nullptr;
  }

  /// From process 0, to those that have no other way to know what comes next.
  void announce(std::string_view text, const std::vector<int>& processes) {
    interpreter_.without_gil([&] {
      // One that misses this is named by the next collective.
      for (const int peer : processes) static_cast<void>(plane_->send(peer, text, after(timeout_)));
    });
  }

  /// None if there was none in time.
  nb::object await_announcement(double timeout) {
    std::string text;
    const Deadline deadline = after(Seconds(timeout));
    const bool has_come = interpreter_.without_gil(
        [&] { return wait_until(deadline, [&] { return plane_->try_receive(0, text, deadline); }); });
    return has_come ? decoded(text) : nb::none();
  }

  /// The ports are in the order of connect()'s ranks.
  nb::object update(Version version, const nb::list& source_ports, const nb::list& sink_ports, std::uintptr_t stream) {
    for (std::size_t index = 0; index < sources_.size(); ++index) sources_[index].attach(source_ports[index]);
    for (std::size_t index = 0; index < sinks_.size(); ++index) sinks_[index].attach(sink_ports[index]);
    const Report report = interpreter_.without_gil([&] {
      const std::scoped_lock lock(connection_mutex_);
      const Report own = connected().update(version, stream_at(stream));
      committed_ = version;
      return own;
    });
    interpreter_.raise_pending();
    return fields_of(report);
  }

  /// Of the weights of `version`, which are `shown` for each sink. Returns the bytes read, and the buffers skipped.
  std::pair<std::int64_t, std::vector<std::string>> audit(Version version, const std::vector<const Addresses*>& shown,
                                                          std::uintptr_t stream) {
    const GilReleased released;
    const std::unique_lock lock(connection_mutex_, std::try_to_lock);
    if (!lock || !connection_ || committed_ != version) {
      fail("version {} cannot be audited, as its connection has closed or has begun another update", version);
    }
    for (std::size_t index = 0; index < sinks_.size(); ++index) sinks_[index].show(shown.at(index)->readable());
    Audit result = connection_->audit(stream_at(stream));
    return {result.bytes, std::move(result.skipped)};
  }

  /// None, or why the session has ended and whether that was sudden. It does not wait.
  nb::object ending() {
    const std::optional<tcp::TcpControlPlane::Ending>& ending = plane_->ending();
    if (!ending) return nb::none();
    return nb::make_tuple(decoded(ending->reason), ending->is_sudden);
  }

  void interrupt() { interpreter_.interrupt(); }

  void close(std::string reason) {
    plane_->leave(std::move(reason));
    disconnect();
  }

 private:
  tcp::TcpControlPlane::Hooks hooks() {
    return {[this] { return interpreter_.interrupted(); },
            [this](const NetworkNeeds& needs) {
              auto network = std::make_unique<tcp::TcpTransport>(*plane_, needs);
              network_ = network.get();
              return network;
            }};
  }

  Connection& connected() {
    if (!connection_) fail("the session has no connection");
    return *connection_;
  }

  Interpreter interpreter_;
  pid_t owner_ = ::getpid();
  Seconds timeout_;
  std::shared_ptr<tcp::TcpControlPlane> plane_;
  Collective collective_;
  std::deque<PythonSource> sources_;
  std::deque<PythonSink> sinks_;
  std::mutex connection_mutex_;
  std::unique_ptr<Connection> connection_;
  tcp::TcpTransport* network_ = nullptr;  ///< The connection owns it.
  std::optional<Version> committed_;
};

}  // namespace

void bind_session(nb::module_& module) {
  nb::class_<Session>(module, "Session")
      .def(nb::init<int, std::vector<std::string>, const std::vector<int>&, double>(), "process"_a, "names"_a,
           "descriptors"_a, "timeout"_a)
      .def("gather", &Session::gather, "doing"_a, "contribute"_a, "timeout"_a = nb::none())
      .def("share", &Session::share, "doing"_a, "text"_a)
      .def("assemble", &Session::assemble, "doing"_a, "describe"_a)
      .def("connect", &Session::connect, "sources"_a, "sinks"_a, "sink_ports"_a, "options"_a, "gpu"_a.none(),
           "frozen"_a)
      .def("transports", &Session::transports)
      .def("network_peers", &Session::network_peers)
      .def("start_network", &Session::start_network, "descriptors"_a)
      .def("disconnect", &Session::disconnect)
      .def("announce", &Session::announce, "text"_a, "processes"_a)
      .def("await_announcement", &Session::await_announcement, "timeout"_a)
      .def("update", &Session::update, "version"_a, "source_ports"_a, "sink_ports"_a, "stream"_a)
      .def("audit", &Session::audit, "version"_a, "shown"_a, "stream"_a)
      .def("ending", &Session::ending)
      .def("interrupt", &Session::interrupt)
      .def("close", &Session::close, "reason"_a);
  module.def("host_identity", &host_identity);
  module.def("address_of_interface", &address_of_interface, "name"_a);
  module.def(
      "keep_from_forks", [](int descriptor) { keep_from_forks([&] { return descriptor; }); }, "descriptor"_a);
}

}  // namespace reshard::python
