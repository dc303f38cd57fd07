"""A Ray cluster on loopback, until it is killed: hosts.py COUNT. Each node has one GPU, and a host name of its own."""

import ctypes
import signal
import socket
import sys

from ray.cluster_utils import Cluster

NEW_HOST_NAME = 0x04000000  # CLONE_NEWUTS

cluster = Cluster()
for host in range(1, int(sys.argv[1]) + 1):
    if ctypes.CDLL(None).unshare(NEW_HOST_NAME):
        sys.exit("this process cannot have a host name of its own")
    socket.sethostname(f"127.0.1.{host}")  # It needs no entry in /etc/hosts.
    cluster.add_node(num_cpus=24, num_gpus=1, include_dashboard=False, node_ip_address="127.0.0.1")
print(f"The cluster is at {cluster.address}.", flush=True)
signal.pause()
