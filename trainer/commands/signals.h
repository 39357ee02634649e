// How signals stop a run, and what the exit status then is.
#pragma once

namespace fsdp::trainer {

/// From now on SIGUSR1 asks for a stop.
void stop_on_user_signal();

/// From now on SIGTERM, SIGINT and SIGHUP do too, unless SIGHUP is ignored, as under nohup. A second SIGINT ends the
/// process at once.
void stop_on_termination_signals();

/// The signal by which this process has been asked to stop, or 0.
int stop_signal();

/// Notes that the job has saved and stopped because one of its ranks had `signal`.
void note_stop(int signal);

/// The status of a command that did not fail: 0, or 128 and the number of the termination signal that stopped it.
int success_status();

}  // namespace fsdp::trainer
