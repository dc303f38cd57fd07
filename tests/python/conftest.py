import os
import shutil
import socket
import tempfile
from pathlib import Path

# Threads do not survive the forks that jobs.py makes.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
# For the interpreters that tests start.
os.environ["PYTHONPATH"] = str(Path(__file__).parents[2] / "adapters")
# The engines never remove their sockets and caches, so all temporary files go in one folder that is removed at the end.
SCRATCH = os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(prefix="reshard-")
os.chmod(SCRATCH, 0o1777)
# The user's token is made there too, and not in the real home folder.
os.environ["XDG_CONFIG_HOME"] = tempfile.mkdtemp()
os.environ.pop("RESHARD_TOKEN", None)

import pytest  # noqa: E402


def pytest_unconfigure():
    shutil.rmtree(SCRATCH, ignore_errors=True)


@pytest.fixture
def address():
    """A socket that is bound but does not listen keeps the port from other listeners, yet lets a Sender have it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"
