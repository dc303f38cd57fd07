#include "interruption.h"

#include <atomic>
#include <csignal>

#include "interface/support/fail.h"

namespace reshard::cli {
namespace {

std::atomic<int> noted = 0;

}  // namespace

void defer_interruptions() {
  struct sigaction action {};
  action.sa_handler = [](int signal) { noted = signal; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    // nohup, and a shell's background jobs, ask for some of these to be ignored.
    struct sigaction before {};
    ::sigaction(signal, nullptr, &before);
    if (before.sa_handler != SIG_IGN) ::sigaction(signal, &action, nullptr);
  }
}

void stop_if_interrupted() {
  if (noted != 0) fail<SystemError>("interrupted");
}

void resume_interruption() {
  if (noted != 0) std::raise(noted);
}

}  // namespace reshard::cli
