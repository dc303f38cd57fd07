"""Hosts on one machine: network namespaces, each with a rate-limited link to one switch."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

INSIDE = "RESHARD_BENCH_ISOLATED"
SUBNET = "10.77.0"
INTERFACE = "eth0"
# What a link may send at once after a pause, and how long a packet may queue.
SHAPING = "burst 128kb latency 10ms"
LONGEST_RUN_SECONDS = 300

# Runs a command line on a host, as ssh would. MPI tells hosts apart by their names.
AGENT = """#!/bin/sh
host=$1
shift
exec ip netns exec "$host" unshare --uts sh -c "hostname $host && $*"
"""


def isolate() -> None:
    """Starts this script again with its own network, mounts and processes, and returns only there.

    So nothing outside can be reached or changed, and the kernel removes it all however the script ends.
    """
    if os.environ.get(INSIDE) and os.getpid() == 1:
        for folder in ("/run", "/dev/shm"):
            configure(f"mount -t tmpfs none {folder}")
        os.environ["TMPDIR"] = "/run"
        return
    if os.geteuid() != 0:
        sys.exit("This benchmark needs root, to make network namespaces.")
    if missing := [name for name in ("ip", "tc", "setpriv", "unshare", "mpirun") if not shutil.which(name)]:
        sys.exit(f"This benchmark needs {', '.join(missing)}.")
    apart = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    if (trial := subprocess.run([*apart, "true"], capture_output=True, text=True)).returncode != 0:
        sys.exit(f"This benchmark needs the right to make namespaces, which a container may lack: {trial.stderr}")
    command = ["setpriv", "--pdeathsig", "KILL", *apart, sys.executable, *sys.argv]
    sys.exit(subprocess.run(command, env=os.environ | {INSIDE: "1"}).returncode)


def configure(command: str) -> None:
    subprocess.run(command.split(), check=True)


def address_of(host: int) -> str:
    return f"{SUBNET}.{host + 1}"


def make_hosts(count: int, megabits: int) -> None:
    """Call `isolate` first. This process is then on the switch."""
    configure("ip link set lo up")
    configure("ip link add name switch type bridge")
    configure(f"ip address add {SUBNET}.254/24 dev switch")
    configure("ip link set switch up")
    for host in range(count):
        name, port = address_of(host), f"port{host}"
        configure(f"ip netns add {name}")
        configure(f"ip link add name {port} type veth peer name {INTERFACE} netns {name}")
        configure(f"ip link set {port} master switch up")
        configure(f"ip -n {name} address add {name}/24 dev {INTERFACE}")
        configure(f"ip -n {name} link set {INTERFACE} up")
        configure(f"ip -n {name} link set lo up")
        configure(f"tc -n {name} qdisc add dev {INTERFACE} root tbf rate {megabits}mbit {SHAPING}")
        configure(f"tc qdisc add dev {port} root tbf rate {megabits}mbit {SHAPING}")


def mpirun(hosts: Sequence[int]) -> list[str]:
    """The start of a command that runs process i on `hosts[i]`, with nothing but TCP between processes."""
    agent = Path("/run/agent")
    agent.write_text(AGENT)
    agent.chmod(0o700)
    settings = {
        "plm_rsh_agent": agent,
        "plm_rsh_no_tree_spawn": 1,
        "pml": "ob1",
        "btl": "tcp,self",
        "btl_tcp_if_include": f"{SUBNET}.0/24",
        # No host knows that the others share its cores.
        "mpi_yield_when_idle": 1,
    }
    options = [word for key, value in settings.items() for word in ("--mca", key, str(value))]
    return ["mpirun", *options, "--bind-to", "none", "--host", ",".join(map(address_of, hosts))]


def run_on_hosts(count: int, script: Path, *arguments: object) -> str:
    """Runs a Python script on each of the first hosts, with torchrun's variables. Returns what host 0 printed."""
    job = {
        "WORLD_SIZE": str(count),
        "MASTER_ADDR": address_of(0),
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": INTERFACE,
        "OMP_NUM_THREADS": "1",
    }
    with ExitStack() as stack:
        output, errors = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))
        processes = [
            subprocess.Popen(
                ["ip", "netns", "exec", address_of(host), sys.executable, script, *map(str, arguments)],
                env=os.environ | job | {"RANK": str(host)},
                stdout=errors if host else output,
                stderr=errors,
            )
            for host in range(count)
        ]
        if any(process.wait(LONGEST_RUN_SECONDS) for process in processes):
            errors.seek(0)
            sys.exit(f"{script.name} failed:\n{errors.read()}")
        output.seek(0)
        return output.read()
