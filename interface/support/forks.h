#pragma once

#include <functional>

namespace reshard {

/// This calls `open` for a socket, or -1, and returns that with its `errno`. No process that is forked from now on has
/// the socket: it finds /dev/null under that number. So a port is freed, and a peer sees the end, when this process
/// dies. Forks wait for `open`. The socket is closed like any other.
int keep_from_forks(const std::function<int()>& open);

}  // namespace reshard
