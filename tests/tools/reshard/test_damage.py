"""Files whose checksums are wrong, and files that are written while they are read."""

import io
import os
import re
import shutil
import signal
import struct
import subprocess
import time
import zipfile
from pathlib import Path

from support import BAD_INPUT, CHECKPOINTS, FAILED, MODELS, PROGRAM, TIME_LIMIT, ProgramTest, read_tensors

GENERATOR_BYTES = 5056  # Megatron also saves the state of PyTorch's random numbers, which is never read.


def largest_record(contents, kind):
    """The offset and size of the largest record whose name has `kind`, in any of the archives that lie end to end."""
    start, found = 0, []
    for end in re.finditer(rb"PK\x05\x06", contents):
        for record in zipfile.ZipFile(io.BytesIO(contents[start : end.start() + 22])).infolist():
            header = start + record.header_offset
            if kind in record.filename and record.file_size != GENERATOR_BYTES:
                found.append((record.file_size, header + 30 + sum(struct.unpack_from("<HH", contents, header + 26))))
        start = end.start() + 22
    size, offset = max(found)
    return offset, size


class ChecksumTest(ProgramTest):
    def damaged(self, name, pattern, kind="/data/", where=0.5):
        folder = self.scratch / "damaged"
        shutil.rmtree(folder, ignore_errors=True)
        path = min(shutil.copytree(CHECKPOINTS / name, folder).rglob(pattern))
        contents = bytearray(path.read_bytes())
        offset, size = largest_record(contents, kind)
        contents[offset + int(where * (size - 1))] ^= 1
        path.write_bytes(contents)
        return folder, rf"{path.name} is damaged.*CRC-32"

    def test_a_flipped_bit_is_refused_in_every_format_that_has_checksums(self):
        for name, pattern in (
            ("mixtral--bin-indexed", "*.bin"),
            ("mixtral--fsdp1-s3", "*rank_1.pt"),
            ("mixtral--fsdp2-s5-inner", "*rank_2.pt"),
            ("mixtral--dcp-s3", "__1_0.distcp"),
            ("mixtral--megatron-tp2-ep2-etp1", "model_optim_rng.pt"),
            ("mixtral--megatron015-dist", "__0_0.distcp"),
        ):
            for kind, where, to in ("/data/", 0, "hf"), ("/data/", 1, "vllm:tp=2"), ("data.pkl", 0.5, "hf"):
                with self.subTest(name, kind=kind, where=where):
                    folder, message = self.damaged(name, pattern, kind, where)
                    self.assert_refused(folder, to=to, mentions=message)

    def test_every_command_that_reads_the_weights_finds_it(self):
        folder, message = self.damaged("mixtral--fsdp2-s3", "*rank_1.pt")
        for words in (
            ("verify", folder, MODELS / "mixtral"),
            ("verify", folder, folder),
            ("inspect", folder, "--digest"),
            ("convert", folder, "--to", "hf", "--dtype", "fp8-block", "-o", self.out),
            ("sync", folder, "--to", "vllm:tp=2"),
            ("sync", folder, "--from", "megatron:tp=2", "--to", "hf"),
        ):
            with self.subTest(words):
                self.assertRegex(self.reshard(*words, status=BAD_INPUT).stderr, message)
        self.assertRegex(self.json_of("inspect", folder, "--digest", status=BAD_INPUT)["problem"], message)

    def test_a_save_without_checksums_is_read(self):
        folder = shutil.copytree(CHECKPOINTS / "mixtral--dcp-s3", self.scratch / "plain")
        for path in folder.glob("*.distcp"):
            path.write_bytes(
                re.sub(rb"(?s)(PK\x01\x02.{12}).{4}", lambda found: found[1] + bytes(4), path.read_bytes())
            )
        self.convert(folder)
        self.assert_same(read_tensors(self.out), read_tensors(MODELS / "mixtral"))


class SwappedShardsTest(ProgramTest):
    def test_an_engines_files_know_their_names(self):
        self.convert(MODELS / "llama", to="vllm:tp=2")
        first, second = sorted(self.out.glob("*.safetensors"))
        spare = first.rename(self.scratch / "spare")
        second.rename(first)
        spare.rename(second)
        done = self.reshard("inspect", self.out, status=BAD_INPUT)
        self.assertIn(f"{first.name} was written as {second.name}", done.stderr)


class ChangingInputTest(ProgramTest):
    def bytes_read_by(self, process):
        self.assertIsNone(process.poll())
        return int(Path(f"/proc/{process.pid}/io").read_text().split()[1])

    def test_no_command_gives_a_result(self):
        model = self.make_zeros(1 << 29)
        weights = model / "model.safetensors"
        for words in (
            ("convert", model, "--to", "hf", "-o", self.out),
            ("sync", model, "--to", "hf", "-o", self.out),
            ("verify", model, model),
            ("inspect", model, "--digest"),
        ):
            command = ["nice", "-n", "19", PROGRAM, *words]
            with self.subTest(words[0]), subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
                while self.bytes_read_by(process) < 16 << 20:
                    time.sleep(0.001)
                process.send_signal(signal.SIGSTOP)
                before = weights.stat()
                with weights.open("r+b") as file:
                    file.seek(1 << 20)
                    file.write(b"new")
                os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
                process.send_signal(signal.SIGCONT)
                self.assertIn("model.safetensors was changed", process.communicate(timeout=TIME_LIMIT)[1])
                self.assertEqual(process.returncode, FAILED)
                self.assert_no_output()
