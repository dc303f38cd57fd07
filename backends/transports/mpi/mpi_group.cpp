#include <reshard/mpi.h>

#include "backends/transports/mpi/mpi_transport.h"
#include "backends/transports/mpi/request.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

constexpr int kControlTag = 0;
constexpr int kBucketTag = 1;
constexpr std::size_t kUsualMessageBytes = 256;

MPI_Comm duplicate(MPI_Comm communicator, Seconds timeout) {
  if (!mpi::is_running()) fail("MPI is not initialised");
  require_valid_timeout(timeout);
  // A collective cannot be called off, and may write its result at any later time.
  const auto copy = std::make_shared<MPI_Comm>(MPI_COMM_NULL);
  MPI_Request request = MPI_REQUEST_NULL;
  mpi::check(MPI_Comm_idup(communicator, copy.get(), &request), "MPI_Comm_idup");
  const auto done = [&] {
    int complete = 0;
    mpi::check(MPI_Test(&request, &complete, MPI_STATUS_IGNORE), "MPI_Test");
    return complete != 0;
  };
  if (!wait_until(after(timeout), done)) {
    mpi::keep_forever(copy);
    fail<PeerError>("not every process joined the group within {} s", timeout.count());
  }
  mpi::check(MPI_Comm_set_errhandler(*copy, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return *copy;
}

class MpiControlPlane final : public ControlPlane {
 public:
  MpiControlPlane(MPI_Comm communicator, Seconds timeout) : communicator_(duplicate(communicator, timeout)) {
    MPI_Comm_rank(communicator_, &process_);
    MPI_Comm_size(communicator_, &processes_);
    text_->reserve(kUsualMessageBytes + std::size_t{2} * processes_);
  }

  MpiControlPlane(const MpiControlPlane&) = delete;
  MpiControlPlane& operator=(const MpiControlPlane&) = delete;

  /// Freeing is collective, so it is not safe once a process may be gone.
  ~MpiControlPlane() override {
    if (!broken() && mpi::is_running()) MPI_Comm_free(&communicator_);
  }

  [[nodiscard]] int process() const override { return process_; }
  [[nodiscard]] int processes() const override { return processes_; }

  bool send(int peer, std::string_view message, Deadline deadline) override {
    text_->assign(message);
    request_.send(std::as_bytes(std::span(*text_)), peer, kControlTag, communicator_);
    return finish(deadline);
  }

  bool try_receive(int peer, std::string& message, Deadline deadline) override {
    int waiting = 0;
    int length = 0;
    MPI_Status status;
    mpi::check(MPI_Iprobe(peer, kControlTag, communicator_, &waiting, &status), "MPI_Iprobe");
    if (waiting == 0) return false;
    mpi::check(MPI_Get_count(&status, MPI_BYTE, &length), "MPI_Get_count");
    text_->resize(length);
    request_.receive(std::as_writable_bytes(std::span(*text_)), peer, kControlTag, communicator_);
    if (!finish(deadline)) return false;
    message.assign(*text_);
    return true;
  }

  std::unique_ptr<Transport> open_network(const NetworkNeeds& needs) override {
    return std::make_unique<mpi::MpiTransport>(communicator_, kBucketTag, processes_, needs);
  }

 private:
  bool finish(Deadline deadline) {
    if (wait_until(deadline, [&] { return request_.done(); })) return true;
    if (request_.abandon()) mpi::keep_forever(std::exchange(text_, std::make_shared<std::string>()));
    return false;
  }

  MPI_Comm communicator_;
  int process_ = 0;
  int processes_ = 0;
  std::shared_ptr<std::string> text_ = std::make_shared<std::string>();
  mpi::Request request_;
};

}  // namespace

ProcessGroup mpi_group(MPI_Comm communicator, std::chrono::duration<double> timeout) {
  return group_over(std::make_shared<MpiControlPlane>(communicator, timeout));
}

}  // namespace reshard
