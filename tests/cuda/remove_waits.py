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

ROOT = Path(__file__).resolve().parents[2]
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


class Wait(NamedTuple):
    what: str
    test: str
    text: str
    without: str = ""


WAITS = {
    "backends/cuda/cuda_device.cpp": [
        Wait("tables uploaded", LAST, "gpu.finish(streams_.front().get());"),
        Wait("addresses uploaded, at close", "a connection that is closed*", "gpu_.finish(streams_.front().get());"),
        Wait("caller's event", COLLECTIVES, "gpu_.record(fence_, binding.stream);"),
        Wait("caller's work", COLLECTIVES, "[&] { return gpu_.reached(fence_); }", "[&] { return true; }"),
        Wait("caller's deadline", "the caller's stream*", "wait_until(binding.deadline", "wait_until(Deadline::max()"),
        Wait("addresses uploaded", LAST, ".get())) follow(streams_.front().get());", ".get())) {}"),
        Wait("launch's event", LAST, "gpu_.record(events_[event], stream);"),
        Wait("launch", LAST, "= !gpu_.reached(events_[event])", "= false"),
        Wait("crates", LAST, " && !ferry_.is_running(event)"),
        Wait("launches, in drain", "the kernel copies*", "backoff; !finished(event);", "backoff; false;"),
        Wait("sink's last reads", "an update goes wrong*", "last group.\n    wait_for_fence();", "\n"),
        Wait("fence's event", LAST, "gpu_.record(fence_, stream);"),
        Wait("fence, on the streams", LAST, "gpu_.hold_until(own.get(), fence_);", "{}"),
        Wait("fence, on the ferry's", LAST, "gpu_.hold_until(ferry_.stream(), fence_);"),
        Wait("tallies uploaded", LAST, "follow(streams_.front().get());\n  open_tallies_", "open_tallies_"),
        Wait("tallies' event", LAST, "gpu_.record(fence_, streams_.front().get());"),
        Wait("tallies downloaded", LAST, "wait_for_fence();\n  std::memcpy", "std::memcpy"),
    ],
    "backends/cuda/cuda_workshop.cpp": [
        Wait("workspace uploaded", TRANSFORMS, "stream_.get());\n  finish();\n}\n\nbool", "stream_.get());\n}\n\nbool"),
        Wait("maxima", TRANSFORMS, "finish();\n}\n\nvoid CudaWorkshop::finish", "}\n\nvoid CudaWorkshop::finish"),
        Wait("workshop's event", TRANSFORMS, "gpu_.record(done_, stream_.get());"),
    ],
    "backends/cuda/ferry.cpp": [
        Wait("crate loaded", "a crate waits*", "loading && cpu_->finished(number)) {", "loading) {"),
        Wait("crate's event", LAST, "gpu_.record(crate.crossed, stream());"),
        Wait("crate's launch", LAST, " && gpu_.reached(crate.crossed)"),
        Wait("crate unloaded", "a crate waits*", " && cpu_->finished(number)) finish", ") finish"),
    ],
    "backends/cuda/staged_transport.cpp": [
        Wait("download's event", LAST, "gpu_.record(outgoing.downloaded, stream_.get());"),
        Wait("download", LAST, "gpu_.reached(outgoing.downloaded)", "true"),
        Wait("bucket handed on", LAST, "outgoing_[slot].readers.empty() && "),
        Wait("carrier's release", LAGS, " && carriers_[peer]->released(peer, slot)"),
        Wait("downloads, after a failure", INTERRUPTED, "gpu_.finish(stream_.get());"),
    ],
    "backends/cuda/nccl_transport.cpp": [
        Wait("group's event", LAST, "gpu_.record(event, communicator_->stream());"),
        Wait("group", LAST, " && gpu_.reached(event_of(reached))"),
        Wait("call taken effect", ANY_NCCL, "if (!is_ready) return;"),
        Wait(
            "errors polled after events",
            "a receive that has failed*",
            "const bool is_ready = communicator_->is_ready();",
            "const bool is_ready = reached == at_.ended && communicator_->is_ready();",
        ),
        Wait("bucket packed", LAST, "headway.sent >= group.needs.sent", "true"),
        Wait("slot unpacked", LAST, "headway.expected >= group.needs.expected", "true"),
        Wait("others unpacked", "an NCCL group does not*", "headway.unpacked >= group.needs.unpacked", "true"),
        Wait("others handed on", "a sink that waits*", "staged_->is_holding_back()", "false"),
        Wait("lodger's slot", LAGS, "leg.index < at_.returned + plan_.slots", "true"),
        Wait("lodger's release", LAGS, " && plan_.to_lodger->released(plan_.lodger, slot_of(at_.returned))"),
        Wait("watchdog set", DEAD_SENDER, "communicator_->expire_at(deadline_);", "{}"),
        Wait("watchdog cleared", "*may rest for longer*", "communicator_->expire_at(Deadline::max());", "{}"),
    ],
    "backends/cuda/communicator.cpp": [
        Wait("call settled", COLLECTIVES, "!std::exchange(is_settled_, true)", "false"),
        Wait("abort", INTERRUPTED, "loaded_nccl().abort(handle);"),
        Wait("stream emptied", ABORT, "gpu.finish(shared->stream.get());"),
        Wait("watchdog ended", ABORT, "wait_for(lock, patience,", "wait_for(lock, 0 * patience,"),
        Wait("watchdog's patience", ABORT, "wait_for(lock, patience,", "wait_for(lock, Seconds(99),"),
    ],
    "backends/cuda/lease.cpp": [
        Wait("readers, at close", RING, "std::ranges::none_of(leases, is_held)", "true"),
        Wait("readers, afterwards", RING, "std::ranges::any_of(leases, is_held)", "false"),
    ],
    "backends/cuda/ring.cpp": [
        Wait(
            "closed before let go",
            RING,
            "peers_.clear();",
            "for (auto& p : peers_) p.second.lease = Descriptor();\npeers_.clear();",
        ),
    ],
    "api/gpu_plane.cpp": [
        Wait("joined", ANY_NCCL, "return communicator->is_ready();", "return true;"),
        Wait("collectives, before the trial", COLLECTIVES, "gpu_->finish_all();"),
        Wait("trial on the stream", ANY_NCCL, "communicator.is_ready() && "),
        Wait("trial's event", ANY_NCCL, "gpu_->record(ended, communicator.stream());", "{}"),
        Wait("trial", ANY_NCCL, " && gpu_->reached(ended)"),
        Wait("NCCL abandoned first", INTERRUPTED, "insert(wiring.pumps.begin(),", "insert(wiring.pumps.end(),"),
    ],
    "resharder/emitter.cpp": [
        Wait("pack", LAST, " && device_.finished(kPackEvents + slot_of(at.finished))"),
        Wait("unpack", LAST, " && device_.finished(kUnpackEvents + slot_of(at.finished))"),
        Wait("local copy", LAST, " && device_.finished(local_event(at.finished))"),
        Wait("readers' release", LAGS, " && !holder_of(at.freed)"),
        Wait("transfers for a lodger", LAGS, "std::ranges::all_of(wiring_.pumps, &Pump::is_done)", "true"),
        Wait("drain, after a failure", INTERRUPTED, "device_.drain();\n    throw;", "throw;"),
        Wait(
            "abort before drain",
            INTERRUPTED,
            "for (Pump* pump : wiring_.pumps) pump->abandon();",
            "device_.drain();\nfor (Pump* pump : wiring_.pumps) pump->abandon();",
        ),
    ],
    "resharder/staging.cpp": [Wait("sink's reads", LAST, "device_.follow(stream_);", "{}")],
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
