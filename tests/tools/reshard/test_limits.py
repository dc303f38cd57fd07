"""Running out of memory or descriptors is an error with a remedy, and leaves nothing behind."""

import resource
import shutil
import subprocess

from support import CHECKPOINTS, DONE, FAILED, PROGRAM, ROOT, TIME_LIMIT, ProgramTest


def limited(kind, most):
    return lambda: resource.setrlimit(kind, (most, most))


class LimitTest(ProgramTest):
    def setUp(self):
        super().setUp()
        if not self.starts_within(256 << 20):
            self.skipTest("a sanitizer needs terabytes of addresses, and descriptors of its own")

    def run_with(self, kind, most, *words):
        options = {"capture_output": True, "text": True, "timeout": TIME_LIMIT, "preexec_fn": limited(kind, most)}
        return subprocess.run([PROGRAM, *words], check=False, **options)

    def test_descriptors(self):
        words = ("convert", CHECKPOINTS / "qwen2--fsdp2-s2-tp2", "--to", "vllm:tp=2,dp=12", "-o", self.out)
        statuses = []
        for most in range(8, 44, 3):
            with self.subTest(most):
                done = self.run_with(resource.RLIMIT_NOFILE, most, *words)
                statuses.append(done.returncode)
                if done.returncode == DONE:
                    shutil.rmtree(self.out)
                else:
                    self.assertIn("ulimit -n", done.stderr)
                self.assert_no_output()
        self.assertLessEqual({DONE, FAILED}, set(statuses))

    def test_memory(self):
        least = next(most for most in range(16, 257, 8) if self.starts_within(most << 20))
        plan = (
            "plan",
            ROOT / "benchmarks/configs/deepseek-v3.json",
            "--from",
            "fsdp2:shard=1024",
            "--to",
            "vllm:tp=32,ep=32",
        )
        convert = ("convert", self.make_zeros(1 << 24), "--to", "hf", "-o", self.out)
        for words, spare in ((*plan, "--rank", "0"), (8, 24, 64)), (convert, (0,)):
            for more in spare:
                with self.subTest(words[0], spare=more):
                    done = self.run_with(resource.RLIMIT_AS, least + more << 20, *words)
                    self.assertEqual(done.returncode, FAILED, done.stderr)
                    self.assertRegex(done.stderr, "out of memory.*ulimit -v")
                    self.assert_no_output()

    def starts_within(self, most):
        return self.run_with(resource.RLIMIT_AS, most, "--version").returncode == DONE
