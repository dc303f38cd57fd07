#pragma once

#include "backends/transports/cuda_ipc/ipc_transport.h"
#include "backends/transports/nccl/members.h"
#include "backends/transports/nccl/nccl_transport.h"
#include "interface/transport_factory.h"

namespace reshard::cuda {

/// Every process must be able to work out whom another reaches by NCCL, so no earlier factory may take those peers.
class NcclFactory final : public TransportFactory {
 public:
  /// Collective. Elects the members, and reserves room in `ring` for what they receive. It is null without a GPU.
  NcclFactory(TransportContext& context, Ring* ring);

  [[nodiscard]] std::string_view name() const override { return "NCCL"; }
  [[nodiscard]] bool reaches(int peer) const override { return peers_.contains(peer); }
  [[nodiscard]] std::string offer(std::span<const int> peers) override;
  [[nodiscard]] OpenedTransport open(std::span<const int> peers, std::span<const std::string> offers) override;

 private:
  [[nodiscard]] NcclMembers elect() const;
  /// This process's proxy, or the process whose proxy it is.
  [[nodiscard]] std::optional<int> partner() const;
  [[nodiscard]] bool is_member(int process) const { return members_.delegate(process) == process; }

  /// Collective. If `action` fails on a member, nobody uses NCCL; if on a proxied process, that one does not.
  void attempt(std::string_view doing, const std::function<void()>& action);
  void join(std::string_view id_bytes);
  void try_transfers();
  void await(std::string_view doing, const std::function<bool()>& is_done) const;
  [[nodiscard]] std::vector<NcclGroup> groups_of(std::size_t pass_number) const;

  Ring* ring_;
  int self_;
  std::set<int> peers_;
  NcclMembers members_;
  std::vector<Pass> proxied_passes_;
  std::set<int> proxied_peers_;
  NcclTransport::Plan plan_;
  std::shared_ptr<IpcTransport> to_partner_;
  std::unique_ptr<Communicator> communicator_;
};

}  // namespace reshard::cuda
