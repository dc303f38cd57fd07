"""Help, and mistakes on the command line."""

import os
import re
import shlex
import subprocess
import unittest
from pathlib import Path

from support import BAD_INPUT, FAILED, MODELS, PROGRAM, ProgramTest

COMMANDS = ("convert", "verify", "inspect", "plan", "sync", "bench")
LLAMA = MODELS / "llama"


class UsageTest(ProgramTest):
    def test_help_lists_the_commands_and_exit_statuses(self):
        text = self.reshard("--help").stdout
        for command in COMMANDS:
            self.assertRegex(text, rf"\n  {command} ")
        self.assertIn("Exit status", text)

    def test_every_example_in_the_help_is_a_valid_command_line(self):
        for command in COMMANDS:
            examples = re.findall(
                rf"reshard ({command} .*)", self.reshard(command, "--help").stdout.split("Examples:")[1]
            )
            self.assertTrue(examples, command)
            for example in examples:
                with self.subTest(example):
                    # It gets as far as looking for its input.
                    done = self.reshard(*shlex.split(example), status=BAD_INPUT, cwd=self.scratch)
                    self.assertIn("No such file or directory", done.stderr)

    def test_with_no_gpu_the_doctor_says_why_and_an_update_fails_with_that_reason(self):
        blind = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        findings = self.json_of("doctor", env=blind)
        self.assertEqual(
            [name for name in ("cpu", "shm", "cuda", "ipc", "nccl") if findings[name]["works"]], ["cpu", "shm"]
        )
        reason = findings["cuda"]["detail"]
        self.assertRegex(reason, "built without CUDA|cannot load libcuda|cuInit failed")
        status = BAD_INPUT if "built without" in reason else FAILED
        done = self.reshard("sync", LLAMA, "--to", "hf", "--device", "cuda", "-o", self.out, status=status, env=blind)
        self.assertIn(reason, done.stderr)
        self.assert_no_output()

    def test_version(self):
        self.assertRegex(self.reshard("--version").stdout, r"^reshard \d+\.\d+\.\d+\n$")

    def test_no_command_prints_help_as_an_error(self):
        self.assertIn("Usage", self.reshard(status=BAD_INPUT).stderr)

    def test_a_mistake_is_named(self):
        convert = ("convert", LLAMA, "-o", self.out)
        for words, mention in (
            (("merge",), "merge"),
            (convert, "--to"),
            ((*convert, "--to", "tensorrt"), "tensorrt"),
            ((*convert, "--to", "vllm:tq=2"), "tq"),
            ((*convert, "--to", "vllm:tp=0"), "tp"),
            ((*convert, "--to", "fsdp2:shard=2"), "trainer's layout"),
            ((*convert, "--to", "hf", "--dtype", "int4"), "int4"),
            ((*convert, "--to", "hf", "--rename", "model."), "OLD=NEW"),
            ((*convert, "--to", "hf", "--dropped", "copy"), "--like"),
            (("verify", LLAMA), "SECOND"),
            (("verify", LLAMA, LLAMA, "--rtol", "nan"), "--rtol"),
            (("sync", LLAMA, "--to", "hf", "--bucket-size", "4kb"), "4kb"),
            (("sync", LLAMA, "--to", "hf", "--device", "gpu"), "cpu|cuda|cuda:N"),
            (("sync", LLAMA, "--to", "hf", "--transport", "nccl"), "no GPU"),
            (("sync", LLAMA, "--to", "hf", "--updates", "0"), "--updates"),
        ):
            with self.subTest(words):
                self.assertIn(mention, self.reshard(*words, status=BAD_INPUT).stderr)
                self.assert_no_output()

    def test_an_option_that_would_have_no_effect_is_refused(self):
        for command in ("sync", LLAMA), ("bench", LLAMA, "--from", "fsdp2"):
            for words, need in (
                (("--power-of-two-scales",), "--dtype fp8-block"),
                (("--device-memory", "512MiB"), "--device cuda"),
                (("--free-device-memory", "--device", "cpu"), "--device cuda"),
                (("--delta", *(["0.1"] if "bench" in command else []), "--updates", 1), "--updates 2"),
            ):
                with self.subTest((command, words)):
                    done = self.reshard(*command, "--to", "hf", *words, status=BAD_INPUT)
                    self.assertIn(f"{words[0]} needs {need}", done.stderr)

    def test_a_flag_has_no_value(self):
        self.assertNotIn("{", self.reshard("sync", "--help").stdout)
        for flag in "--no-digest", "--floor":
            self.reshard("sync", LLAMA, "--to", "hf", f"{flag}=false", status=BAD_INPUT)

    @unittest.skipUnless(Path("/dev/full").exists(), "there is no /dev/full")
    def test_losing_the_report_is_a_failure(self):
        with Path("/dev/full").open("w") as full:
            done = subprocess.run([PROGRAM, "inspect", LLAMA], stdout=full, stderr=subprocess.PIPE, check=False)
        self.assertEqual(done.returncode, FAILED)
