#pragma once

// These defer Ctrl-C and similar signals while there is an unfinished output to remove.

namespace reshard::cli {

/// From here on, the first such signal is only noted. A second ends the program.
void defer_interruptions();

/// Throws SystemError if one was noted.
void stop_if_interrupted();

/// Ends the program by the noted signal, if there is one, so that a shell's loop stops too.
void resume_interruption();

}  // namespace reshard::cli
