import socket

import pytest


@pytest.fixture
def address():
    """Reserved for the whole test, or one of the dozens of gloo groups that Megatron makes might take the port.

    A socket that is bound but does not listen keeps the kernel from handing its port out, yet lets a Sender have it.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"
