#include "backends/transports/mpi/request.h"

#include <array>
#include <mutex>
#include <utility>
#include <vector>

#include "interface/support/fail.h"

namespace reshard::mpi {
namespace {

int count_of(std::size_t bytes) {
  if (!std::in_range<int>(bytes)) fail<SystemError>("a message of {} bytes is too long for MPI", bytes);
  return static_cast<int>(bytes);
}

}  // namespace

void check(int code, std::string_view call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail<PeerError>("{} failed: {}", call, std::string_view(text.data(), length));
}

bool is_running() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

void keep_forever(std::shared_ptr<const void> memory) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<const void>>();
  const std::lock_guard lock(mutex);
  kept->push_back(std::move(memory));
}

void Request::send(std::span<const std::byte> bytes, int peer, int tag, MPI_Comm communicator) {
  receiving_ = false;
  check(MPI_Isend(bytes.data(), count_of(bytes.size()), MPI_BYTE, peer, tag, communicator, &request_), "MPI_Isend");
}

void Request::receive(std::span<std::byte> bytes, int peer, int tag, MPI_Comm communicator) {
  receiving_ = true;
  check(MPI_Irecv(bytes.data(), count_of(bytes.size()), MPI_BYTE, peer, tag, communicator, &request_), "MPI_Irecv");
}

bool Request::done() {
  if (request_ == MPI_REQUEST_NULL) return true;
  int complete = 0;
  MPI_Status status;
  check(MPI_Test(&request_, &complete, &status), "MPI_Test");
  if (complete != 0 && receiving_) {
    int count = 0;
    check(MPI_Get_count(&status, MPI_BYTE, &count), "MPI_Get_count");
    received_ = count;
  }
  return complete != 0;
}

bool Request::abandon() noexcept {
  if (request_ == MPI_REQUEST_NULL || !is_running()) return false;
  if (receiving_) MPI_Cancel(&request_);
  MPI_Request_free(&request_);
  return true;
}

}  // namespace reshard::mpi
