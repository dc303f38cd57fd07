"""Removes each wait, event and ordering condition of the GPU path in turn, and requires a test to fail without it.

It changes no file: a copy of the source is compiled, and linked into cuda_test ahead of the library. That takes some
minutes, after `tools/build release cuda_test simulator`. CTest only checks that the list still fits the code.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[4]
BUILD = ROOT / "build/release"
LONGEST_SECONDS = 12  # A test that takes longer has hung.

LAST = "an update is right whatever*"
LAGS = "no slot is used again*"
INTERRUPTED = "an update that is interrupted*"
DEAD_SENDER = "the deadline frees*"
COLLECTIVES = "NCCL neither overlaps*"
ANY_NCCL = "random layouts arrive by NCCL"
ABORT = "an abort keeps*"
RING = "a ring is freed only*"
TRANSFORMS = "transformed weights are right whatever*"

ABANDON = "for (const auto& transport : channels_.transports) transport->abandon();"


class Wait(NamedTuple):
    what: str
    test: str
    text: str
    without: str = ""


WAITS = {
    "backends/devices/cuda/cuda_device.cpp": [
        Wait("tables uploaded", LAST, "gpu.finish(streams_.front().get());"),
        Wait("addresses uploaded, at close", "a connection that is closed*", "gpu_.finish(streams_.front().get());"),
        Wait("caller's event", COLLECTIVES, "gpu_.record(fence_, binding.stream);"),
        Wait("caller's work", COLLECTIVES, "[&] { return gpu_.reached(fence_); }", "[&] { return true; }"),
        Wait("caller's deadline", "the caller's stream*", "wait_until(binding.deadline", "wait_until(Deadline::max()"),
        Wait("addresses uploaded", LAST, ".get())) follow(streams_.front().get());", ".get())) {}"),
        Wait("launch's event", LAST, "gpu_.record(events_[event], stream);"),
        Wait("launch", LAST, "= !gpu_.reached(events_[event])", "= false"),
        Wait("bounce buffers", LAST, " && !host_bounce_.is_running(event)"),
        Wait("launches, in drain", "the kernel copies*", "backoff; !finished(event);", "backoff; false;"),
        Wait("sink's last reads", "an update goes wrong*", "last group.\n    wait_for_fence();", "\n"),
        Wait("fence's event", LAST, "gpu_.record(fence_, stream);"),
        Wait("fence, on the streams", LAST, "gpu_.hold_until(own.get(), fence_);", "{}"),
        Wait("fence, on the host bounce's", LAST, "gpu_.hold_until(host_bounce_.stream(), fence_);"),
        Wait("partial digests uploaded", LAST, "follow(streams_.front().get());\n  open_partials_", "open_partials_"),
        Wait("partial digests' event", LAST, "gpu_.record(fence_, streams_.front().get());"),
        Wait("partial digests downloaded", LAST, "wait_for_fence();\n  std::memcpy", "std::memcpy"),
    ],
    "backends/devices/cuda/formula_table.cpp": [
        Wait("workspace uploaded", TRANSFORMS, "gpu_.finish(stream_.get(), done_);\n}\n\nvoid", "}\n\nvoid"),
        Wait("maxima", TRANSFORMS, "gpu_.finish(stream_.get(), done_);\n}\n\nAddress", "}\n\nAddress"),
    ],
    "backends/devices/cuda/host_bounce.cpp": [
        Wait("bounce buffer loaded", "a bounce buffer waits*", "loading && cpu_->finished(number)) {", "loading) {"),
        Wait("bounce buffer's event", LAST, "gpu_.record(bounce.kernel_done, stream());"),
        Wait("bounce buffer's launch", LAST, " && gpu_.reached(bounce.kernel_done)"),
        Wait("bounce buffer unloaded", "a bounce buffer waits*", " && cpu_->finished(number)) finish", ") finish"),
    ],
    "backends/transports/host_bounce/host_bounce_transport.cpp": [
        Wait("download's event", LAST, "gpu_.record(outgoing.downloaded, stream_.get());"),
        Wait("download", LAST, "gpu_.reached(outgoing.downloaded)", "true"),
        Wait("bucket handed on", LAST, "outgoing_[slot].readers.empty() && "),
        Wait("carrier's release", LAGS, " && carriers_[peer]->released(peer, slot)"),
        Wait("downloads, after a failure", INTERRUPTED, "gpu_.finish(stream_.get());"),
    ],
    "backends/transports/nccl/nccl_transport.cpp": [
        Wait("group's event", LAST, "gpu_.record(event, communicator_->stream());"),
        Wait("group", LAST, " && gpu_.reached(event_of(reached))"),
        Wait("call taken effect", ANY_NCCL, "if (!is_ready) return;"),
        Wait(
            "errors polled after events",
            "a receive that has failed*",
            "const bool is_ready = communicator_->is_ready();",
            "const bool is_ready = reached == at_.ended && communicator_->is_ready();",
        ),
        Wait("bucket packed", LAST, "progress.sent >= group.needs.sent", "true"),
        Wait("slot unpacked", LAST, "progress.expected >= group.needs.expected", "true"),
        Wait("others unpacked", "an NCCL group does not*", "progress.unpacked >= group.needs.unpacked", "true"),
        Wait(
            "others handed on",
            "a sink that waits*",
            "std::ranges::any_of(channels_.transports, &Transport::is_holding_back)",
            "false",
        ),
        Wait("proxied rank's slot", LAGS, "handed_on_before_ + leg.index < at_.returned + ring_.slots()", "true"),
        Wait("proxied rank's release", LAGS, " && plan_.to_proxied->released(plan_.proxied, slot_of(at_.returned))"),
        Wait("watchdog set", DEAD_SENDER, "communicator_->expire_at(deadline_);", "{}"),
        Wait("watchdog cleared", "*may rest for longer*", "communicator_->expire_at(Deadline::max());", "{}"),
    ],
    "backends/transports/nccl/communicator.cpp": [
        Wait("call settled", COLLECTIVES, "!std::exchange(is_settled_, true)", "false"),
        Wait("abort", INTERRUPTED, "loaded_nccl().abort(handle);"),
        Wait("stream emptied", ABORT, "gpu.finish(shared->stream.get());"),
        Wait("watchdog ended", ABORT, "wait_for(lock, timeout,", "wait_for(lock, 0 * timeout,"),
        Wait("watchdog's timeout", ABORT, "wait_for(lock, timeout,", "wait_for(lock, Seconds(99),"),
    ],
    "backends/transports/cuda_ipc/ring.cpp": [
        Wait("readers, at close", RING, "std::ranges::none_of(leases, shm::is_bound)", "true"),
        Wait("readers, afterwards", RING, "std::ranges::any_of(leases, shm::is_bound)", "false"),
        Wait("closed before let go", RING, "opened.memory = {};", "opened.lease = Descriptor();\nopened.memory = {};"),
    ],
    "backends/transports/nccl/factory.cpp": [
        Wait("joined", ANY_NCCL, "return communicator_->is_ready();", "return true;"),
        Wait("collectives, before the trial", COLLECTIVES, "ring_->gpu().finish_all();"),
        Wait("trial on the stream", ANY_NCCL, "communicator_->is_ready() && "),
        Wait("trial's event", ANY_NCCL, "gpu.record(ended, communicator_->stream());", "{}"),
        Wait("trial", ANY_NCCL, " && gpu.reached(ended)"),
    ],
    "resharder/update/emitter.cpp": [
        Wait("pack", LAST, " && device_.finished(kPackEvents + slot_of(at.finished))"),
        Wait("unpack", LAST, " && device_.finished(kUnpackEvents + slot_of(at.finished))"),
        Wait("local copy", LAST, " && device_.finished(local_event(at.finished))"),
        Wait("readers' release", LAGS, " && !holder_of(at.freed)"),
        Wait(
            "transfers for a proxied rank",
            LAGS,
            "std::ranges::all_of(channels_.transports, &Transport::is_done)",
            "true",
        ),
        Wait("drain, after a failure", INTERRUPTED, "device_.drain();\n    throw;", "throw;"),
        Wait("abort before drain", INTERRUPTED, ABANDON, "device_.drain();\n" + ABANDON),
        Wait("NCCL abandoned first", INTERRUPTED, ABANDON, "channels_.transports.back()->abandon();\n" + ABANDON),
    ],
    "resharder/update/group_buffers.cpp": [Wait("sink's reads", LAST, "device_.follow(stream_);", "{}")],
}


def source_without(file, wait):
    source = (ROOT / file).read_text()
    if source.count(wait.text) != 1:
        sys.exit(f"{file} has {source.count(wait.text)} of {wait.text!r}, and not one; update {__file__}")
    return source.replace(wait.text, wait.without)


def build_without(file, wait, scratch):
    source, compiled, program = (scratch / name for name in ("changed.cpp", "changed.o", "cuda_test"))
    source.write_text(source_without(file, wait))
    [entry] = [one for one in json.loads((BUILD / "compile_commands.json").read_text()) if one["file"].endswith(file)]
    words = shlex.split(entry["command"])
    subprocess.run([*words[: words.index("-o")], "-w", "-O0", "-c", source, "-o", compiled], check=True)
    commands = subprocess.check_output(["ninja", "-C", BUILD, "-t", "commands", "cuda_test"], text=True)
    link = commands.splitlines()[-1].replace("-o tests/cuda/cuda_test", f"{compiled} -o {program}")
    assert str(program) in link, link
    subprocess.run(link, shell=True, cwd=BUILD, check=True)
    return program


def outcome(program, test):
    environment = os.environ | {"RESHARD_SIMULATED": "1", "LD_LIBRARY_PATH": str(BUILD / "tests/cuda/simulated")}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program, "--abort", test], env=environment, start_new_session=True, **quiet) as process:
        try:
            return "fails" if process.wait(LONGEST_SECONDS) else "PASSES"
        except subprocess.TimeoutExpired:
            return "hangs"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only check that each wait is still in the code")
    parser.add_argument("only", nargs="*", help="the waits or files to try")
    arguments = parser.parse_args()
    chosen = [(file, wait) for file, waits in WAITS.items() for wait in waits]
    chosen = [(file, wait) for file, wait in chosen if not arguments.only or {file, wait.what} & set(arguments.only)]
    for file, wait in chosen:
        source_without(file, wait)
    if arguments.check:
        return
    for test in {wait.test for _, wait in chosen}:
        if (said := outcome(BUILD / "tests/cuda/cuda_test", test)) != "PASSES":
            sys.exit(f"'{test}' {said} with every wait in place")
    missed = 0
    for file, wait in chosen:
        with tempfile.TemporaryDirectory() as scratch:
            said = outcome(build_without(file, wait, Path(scratch)), wait.test)
        missed += said == "PASSES"
        print(f"{file}: {wait.what}: '{wait.test}' {said}", flush=True)
    print(f"{len(chosen) - missed} of {len(chosen)} are shown to be needed.")
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
