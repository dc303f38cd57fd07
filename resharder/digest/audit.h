#pragma once

#include <span>

#include <reshard/sink.h>

#include "resharder/digest/verifier.h"

namespace reshard {

/// An audit reads the sinks' memory again, and compares it with what `verifier` says was written. `sinks` are the
/// schedule's target ranks, in order, and `binding` lacks only their addresses. Throws a SystemError that names the
/// tensor and the rank, if there is a difference.
Audit audit(const Schedule& schedule, const DigestVerifier& verifier, std::span<Sink* const> sinks, Device& device,
            Binding binding);

}  // namespace reshard
