"""Prints the bytes a second of one plain TCP stream from host 0 to host 1, at its best. links.py runs it on both."""

import os
import socket
import sys
import time

RUNS = 3
CHUNK = 1 << 20


def send(address: tuple[str, int], chunks: int) -> float:
    data, seconds = bytes(CHUNK), []
    with socket.create_server(address) as server, server.accept()[0] as line:
        for _ in range(RUNS):
            start = time.perf_counter()
            for _ in range(chunks):
                line.sendall(data)
            if not line.recv(1):
                raise ConnectionError("the receiver has gone")
            seconds.append(time.perf_counter() - start)
    return chunks * CHUNK / min(seconds)


def receive(address: tuple[str, int], chunks: int) -> None:
    for _ in range(100):
        with socket.socket() as line:
            if line.connect_ex(address) == 0:
                for _ in range(RUNS):
                    for _ in range(chunks):
                        line.recv(CHUNK, socket.MSG_WAITALL)
                    line.sendall(b"!")
                return
        time.sleep(0.1)
    raise ConnectionError(f"nobody listens at {address}")


if __name__ == "__main__":
    where, count = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), int(sys.argv[1]) // CHUNK
    if os.environ["RANK"] == "0":
        print(send(where, count))
    else:
        receive(where, count)
