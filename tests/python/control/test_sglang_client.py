"""What SGLang's level 1 checks on the trainer's side. The server here only answers; sglang_engine has the real one."""

import json
import logging
import os
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

import reshard
from reshard.sglang import update_weights
from toys import alone, failure_of


class Answering(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        fields = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        server.version = fields.get("new_version", server.version)
        if self.path == "/update_weights_from_tensor":
            server.on_load(self)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"weight_version": server.version, **server.info}).encode())

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


def serve(folder, dtype="auto", stored="bfloat16"):
    (folder / "config.json").write_text(json.dumps({"torch_dtype": stored}))
    server = HTTPServer(("127.0.0.1", 0), Answering)
    server.info = {"tp_size": 1, "model_path": str(folder), "version": "1.0.1", "dtype": dtype}
    server.version, server.on_load = "0", lambda request: None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def update(server, tensors, **options):
    options = reshard.Options(transport="network", **options)
    update_weights(tensors.items(), f"127.0.0.1:{server.server_port}", 1, validate=False, options=options)


def test_a_weight_that_would_overflow_in_the_server_is_named(tmp_path):
    def test():
        tensors = {"w": torch.tensor([torch.nan, -1e5])}
        for settings in {"dtype": "half"}, {"stored": "float16"}, {"stored": "float32"}:
            server, loads = serve(tmp_path, **settings), []
            server.on_load = loads.append
            with pytest.raises(reshard.InputError, match="w has the value -100000"):
                update(server, tensors)
            assert not loads
        update(server, {"w": torch.tensor([torch.inf, 65519.0]), "weight_global_scale": torch.tensor(1e6)})
        update(serve(tmp_path), tensors)

    alone(test)


@pytest.mark.parametrize("name", ["digest", "compare_replicas"])
def test_a_safety_setting_that_it_lacks_is_refused(name):
    with pytest.raises(reshard.InputError, match=f"{name}=True"):
        update_weights([], None, 1, options=reshard.Options(**{name: True}))


def test_a_write_meanwhile_fails_the_update_and_the_next_is_logged(tmp_path, caplog):
    def test():
        server, weight = serve(tmp_path), torch.ones(4)
        for write in lambda _: weight.add_(1), lambda _: weight.data.add_(1):
            server.on_load = write
            assert "w was written in place" in failure_of(lambda: update(server, {"w": weight}))
            assert server.version == "incomplete"
        server.on_load = lambda _: None
        with caplog.at_level(logging.INFO, "reshard"):
            update(server, {"w": weight, "strided": torch.ones(2, 3).T})
        assert server.version == "1"
        assert "Updated to version 1 at level 1" in caplog.text

    alone(test)


def has_socket_at(address):
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
            if copy.getsockname() == address:
                return True
    return False


def test_a_process_that_is_forked_during_a_request_lacks_its_socket(tmp_path):
    def test():
        server, seen = serve(tmp_path), []

        def fork(request):
            if (child := os.fork()) == 0:
                os._exit(has_socket_at(request.client_address))
            seen.append((has_socket_at(request.client_address), os.waitpid(child, 0)[1]))

        server.on_load = fork
        update(server, {"w": torch.ones(2)})
        assert seen == [(True, 0)]

    alone(test)
