"""Runs the program named by $RESHARD, and reads and writes checkpoints without its help."""

import json
import os
import pty
import shutil
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[3]
MODELS = ROOT / "tests/data/models"
CHECKPOINTS = ROOT / "tests/data/checkpoints"
PROGRAM = Path(os.environ.get("RESHARD", ROOT / "build/release/reshard")).resolve()
DONE, DIFFERENT, BAD_INPUT, FAILED = range(4)
TIME_LIMIT = 120


class Tensor(NamedTuple):
    dtype: str
    shape: list
    data: bytes


def floats(*values):
    return Tensor("F32", [len(values)], struct.pack(f"<{len(values)}f", *values))


def widened(tensor):
    """A BF16 tensor as F32. Others stay as they are."""
    if tensor.dtype != "BF16":
        return tensor
    halves = (tensor.data[at : at + 2] for at in range(0, len(tensor.data), 2))
    return Tensor("F32", tensor.shape, b"".join(b"\0\0" + half for half in halves))


def read_tensors(folder, pattern="*.safetensors"):
    tensors = {}
    for path in folder.glob(pattern):
        with path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data = file.read()
        for name in entries.keys() - {"__metadata__"}:
            entry = entries[name]
            tensors[name] = Tensor(entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])])
    return tensors


def encode_header(entries):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text


def write_tensors(folder, tensors):
    entries, data = {}, b""
    for name, tensor in tensors.items():
        span = [len(data), len(data) + len(tensor.data)]
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
        data += tensor.data
    (folder / "model.safetensors").write_bytes(encode_header(entries) + data)


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def read_files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class ProgramTest(unittest.TestCase):
    """Gives each test a scratch folder. `self.out` does not exist yet, and has a parent to itself."""

    def setUp(self):
        self.scratch = Path(tempfile.mkdtemp(prefix="reshard-")).resolve()
        self.addCleanup(shutil.rmtree, self.scratch)
        self.out = self.scratch / "results/out"
        self.out.parent.mkdir()

    def reshard(self, *words, status=DONE, launcher=(), **options):
        command = [str(word) for word in (*launcher, PROGRAM, *words)]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=TIME_LIMIT, **options
        )
        self.assertEqual(done.returncode, status, f"{' '.join(command)}\n{done.stdout}{done.stderr}")
        return done

    def json_of(self, *words, **options):
        return json.loads(self.reshard(*words, "--json", **options).stdout)

    def convert(self, model, *words, to="hf", **options):
        return self.reshard("convert", model, "--to", to, "-o", self.out, *words, **options)

    def on_terminal(self, *words):
        """What the program writes to standard error when that is a terminal."""
        ours, theirs = pty.openpty()
        with os.fdopen(ours, "rb", buffering=0) as screen, os.fdopen(theirs, "wb", buffering=0) as terminal:
            subprocess.run(
                [PROGRAM, *words], stdout=subprocess.DEVNULL, stderr=terminal, timeout=TIME_LIMIT, check=True
            )
            terminal.write(b"$")
            shown = b""
            while not shown.endswith(b"$"):
                shown += screen.read(4096)
        return shown[:-1].decode()

    def make_model(self, name, tensors, config=None):
        folder = self.scratch / name
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config or {"model_type": "unheard_of"}))
        write_tensors(folder, tensors)
        return folder

    def make_variant(self, name, model, tensors=(), config=()):
        """A copy of one of the test models, with some tensors and settings changed. None removes one."""

        def changed(entries, changes):
            return {key: value for key, value in (entries | dict(changes)).items() if value is not None}

        folder = MODELS / model
        return self.make_model(name, changed(read_tensors(folder), tensors), changed(read_config(folder), config))

    def make_zeros(self, size):
        """A model of `size` bytes that takes no room on disk."""
        folder = self.make_model("zeros", {})
        header = encode_header({"zeros": {"dtype": "F32", "shape": [size // 4096, 1024], "data_offsets": [0, size]}})
        (folder / "model.safetensors").write_bytes(header)
        os.truncate(folder / "model.safetensors", len(header) + size)
        return folder

    def assert_same(self, got, wanted):
        """For dicts with long values: names the keys that differ."""
        self.assertTrue(wanted)
        self.assertEqual(sorted(key for key in got.keys() | wanted.keys() if got.get(key) != wanted.get(key)), [])

    def assert_no_output(self):
        self.assertEqual(list(self.out.parent.iterdir()), [])

    def assert_refused(self, model, *words, mentions, to="hf"):
        done = self.convert(model, *words, to=to, status=BAD_INPUT)
        self.assertRegex(done.stderr, mentions)
        self.assertEqual(done.stdout, "")
        self.assert_no_output()
