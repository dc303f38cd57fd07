#include "backends/transports/cuda_ipc/factory.h"

#include <algorithm>

namespace reshard::cuda {

GpuLink link_between(const TransportContext& context, int a, int b) {
  const TransportChoice choice = choice_between_gpus(context.options);
  const std::span<const std::string> gpus = context.gpus;
  if (gpus[a].empty() || gpus[b].empty() || choice == TransportChoice::network) return GpuLink::none;
  const bool is_near = context.hosts[a] == context.hosts[b] && (choice != TransportChoice::nccl || gpus[a] == gpus[b]);
  return is_near ? GpuLink::ipc : GpuLink::nccl;
}

std::unique_ptr<Ring> make_ring(const TransportContext& context) {
  const int self = context.control.process();
  std::vector<int> readers;
  for (int process = 0; process < context.control.processes(); ++process) {
    if (process != self && link_between(context, self, process) == GpuLink::ipc) readers.push_back(process);
  }
  std::size_t buckets = 0;
  for (const Pass* pass : context.passes) buckets = std::max({buckets, pass->outgoing.size(), pass->incoming.size()});
  return std::make_unique<Ring>(open_gpu(context.options.device.value()), self, std::move(readers),
                                context.slot_bytes().outgoing, buckets);
}

bool IpcFactory::reaches(int peer) const {
  return link_between(context_, context_.control.process(), peer) == GpuLink::ipc;
}

std::string IpcFactory::offer(std::span<const int> peers) {
  if (peers.empty()) return {};
  transport_ = std::make_shared<IpcTransport>(*ring_, context_.control);
  return transport_->notifications().address();
}

OpenedTransport IpcFactory::open(std::span<const int> peers, std::span<const std::string> offers) {
  if (peers.empty()) return {};
  transport_->notifications().join(peers, offers, after(context_.options.timeout));
  std::set<int> senders;
  for (const Pass* pass : context_.passes) {
    for (const Bucket& bucket : pass->incoming) senders.insert(bucket.path.sender);
  }
  OpenedTransport opened{transport_};
  for (const int peer : peers) {
    if (!senders.contains(peer)) continue;
    const std::string error = system_error_of([&] { ring_->open(peer); });
    if (!error.empty()) opened.refusals[peer] = error;
  }
  return opened;
}

}  // namespace reshard::cuda
