"""OUT appears complete or not at all, and nothing that was there is lost unasked."""

import resource
import shutil
import signal
import subprocess
import time

from support import BAD_INPUT, FAILED, MODELS, PROGRAM, ROOT, TIME_LIMIT, ProgramTest, read_files, read_tensors

LLAMA = MODELS / "llama"
# Takes long enough to write that a signal arrives in time.
LARGE = 1 << 30


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))


class ExistingOutputTest(ProgramTest):
    def test_it_is_kept(self):
        self.convert(LLAMA)
        before = read_files(self.out)
        for command in ("convert", "sync"):
            done = self.reshard(command, MODELS / "qwen2", "--to", "hf", "-o", self.out, status=BAD_INPUT)
            self.assertIn("--overwrite", done.stderr)
            self.assert_same(read_files(self.out), before)

    def test_overwrite_replaces_all_of_it(self):
        self.convert(LLAMA, to="vllm:tp=2")
        self.convert(LLAMA, "--overwrite")
        self.assertEqual(sorted(read_files(self.out.parent)), ["out/config.json", "out/model.safetensors"])

    def test_overwrite_keeps_it_if_writing_fails(self):
        self.convert(LLAMA)
        before = read_files(self.out.parent)
        self.convert(MODELS / "qwen2", "--overwrite", status=FAILED, preexec_fn=limit_file_size)
        self.assert_same(read_files(self.out.parent), before)

    def test_overwrite_replaces_only_a_checkpoint(self):
        self.out.mkdir()
        (self.out / "thesis.tex").write_text("chapter 1")
        self.convert(LLAMA, "--overwrite", status=BAD_INPUT)
        self.assertEqual(read_files(self.out), {"thesis.tex": b"chapter 1"})

    def test_overwrite_names_what_is_in_the_way_and_keeps_everything(self):
        for name in (
            "train.py",
            "README.md",
            ".git/HEAD",
            "checkpoint-500/model.safetensors",
            "optimizer.pt",
            "adapter_model.safetensors",
            "pp-0/notes.txt",
            "additional_chat_templates/notes.txt",
        ):
            with self.subTest(name):
                shutil.rmtree(self.out, ignore_errors=True)
                self.convert(LLAMA, to="vllm:pp=2")
                (self.out / name).parent.mkdir(exist_ok=True)
                (self.out / name).write_text("mine")
                before = read_files(self.out.parent)
                for command in ("convert", "sync"):
                    done = self.reshard(command, LLAMA, "--to", "hf", "-o", self.out, "--overwrite", status=BAD_INPUT)
                    self.assertRegex(done.stderr, rf"out/{name.split('/')[0]}\S* is in the way")
                self.assert_same(read_files(self.out.parent), before)

    def test_overwrite_keeps_a_folder_of_links_such_as_the_hubs_cache(self):
        self.out.mkdir()
        for path in LLAMA.iterdir():
            (self.out / path.name).symlink_to(path)
        self.assertIn(
            "config.json is in the way", self.convert(MODELS / "qwen2", "--overwrite", status=BAD_INPUT).stderr
        )

    def test_overwrite_replaces_what_a_release_has_written(self):
        for stored in (ROOT / "tests/data/shards").iterdir():
            shutil.rmtree(self.out, ignore_errors=True)
            shutil.copytree(stored, self.out)
            self.convert(LLAMA, "--overwrite")
        model = shutil.copytree(LLAMA, self.scratch / "model")
        (model / "additional_chat_templates").mkdir()
        for name in "README.md", "modeling_llama.py", "tokenizer.json", "additional_chat_templates/tools.jinja":
            (model / name).write_text(name)
        for _ in range(2):
            self.convert(model, "--overwrite")
        self.convert(LLAMA, "--overwrite")
        self.assertEqual(sorted(read_files(self.out.parent)), ["out/config.json", "out/model.safetensors"])

    def test_overwrite_tells_a_copied_file_from_the_users_own_of_that_name(self):
        model = shutil.copytree(LLAMA, self.scratch / "model")
        for step, (command, to) in enumerate((("convert", "hf"), ("sync", "vllm:dp=2,pp=2"), ("convert", "hf"))):
            (model / "README.md").write_text(f"step {step}")
            self.reshard(command, model, "--to", to, "-o", self.out, "--overwrite")
            self.assertEqual((self.out / "README.md").read_text(), f"step {step}")
        (self.out / "README.md").write_text("mine")
        self.assertIn("README.md is in the way", self.convert(model, "--overwrite", status=BAD_INPUT).stderr)
        self.assertEqual((self.out / "README.md").read_text(), "mine")
        (model / "README.md").write_text("mine")
        self.convert(model, "--overwrite")

    def test_a_private_folder_stays_private(self):
        self.out.mkdir(mode=0o700)
        for _ in range(2):
            self.convert(LLAMA, "--overwrite")
            self.assertEqual(self.out.stat().st_mode & 0o777, 0o700)

    def test_a_link_brings_no_other_file_of_the_users_into_the_output(self):
        model = shutil.copytree(LLAMA, self.scratch / "model")
        for name in "secrets/key", "blobs/0123", "tokenizer/tokenizer.json":
            (self.scratch / name).parent.mkdir()
            (self.scratch / name).write_text(name)
        for name in "key", "vocab.json":
            (model / name).symlink_to("../secrets/key")
            self.assert_refused(model, mentions=f"{name} is a link to .*secrets/key")
            (model / name).unlink()
        (model / "README.md").symlink_to("../blobs/0123")
        (model / "tokenizer.json").symlink_to("../tokenizer/tokenizer.json")
        self.convert(model)
        self.assertEqual((self.out / "README.md").read_text(), "blobs/0123")

    def test_overwrite_never_replaces_an_input(self):
        shutil.copytree(LLAMA, self.out)
        self.assertIn("input", self.convert(self.out, "--overwrite", to="vllm", status=BAD_INPUT).stderr)
        self.assertIn("input", self.convert(LLAMA, "--like", self.out, "--overwrite", status=BAD_INPUT).stderr)
        self.assertIn("input", self.convert(LLAMA, "--config", self.out, "--overwrite", status=BAD_INPUT).stderr)
        self.assert_same(read_files(self.out), read_files(LLAMA))

    def test_overwrite_never_replaces_the_files_behind_an_input(self):
        self.out = self.out.parent / "huggingface"
        shutil.copytree(LLAMA, self.out)
        links = self.scratch / "links"
        links.mkdir()
        for path in self.out.iterdir():
            (links / path.name).symlink_to(path)
        for model in (self.out.parent, links):
            self.assertIn("input", self.convert(model, "--overwrite", "--dtype", "fp16", status=BAD_INPUT).stderr)
        self.assert_same(read_files(self.out), read_files(LLAMA))

    def test_an_empty_folder_or_a_new_path_will_do(self):
        self.out.mkdir()
        for out in (self.out, self.scratch / "my models/modèle"):
            self.reshard("convert", LLAMA, "--to", "hf", "-o", f"{out}/")
            self.assert_same(read_tensors(out), read_tensors(LLAMA))


class FailureTest(ProgramTest):
    def start_writing(self, command, *more):
        """Returns once the weights' file exists."""
        words = [PROGRAM, command, self.scratch / "zeros", "--to", "hf", "-o", self.out, *more]
        process = subprocess.Popen(
            words,
            stderr=subprocess.DEVNULL,
            # A test runner in the background passes on an order to ignore it.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        while not any(path.stat().st_size for path in self.out.parent.glob("*.partial-*/model.safetensors")):
            self.assertIsNone(process.poll())
            time.sleep(0.001)
        return process

    def test_disk_space_is_checked_first(self):
        size = 2 * shutil.disk_usage(self.scratch).total >> 20 << 20
        try:
            model = self.make_zeros(size)
        except OSError as error:
            self.skipTest(f"this file system holds no sparse file of {size} bytes: {error}")
        self.assertRegex(self.convert(model, status=FAILED).stderr, rf"needs {size >> 20} MiB.* only \d+ MiB free")
        self.assert_no_output()

    def test_a_failed_write_leaves_nothing(self):
        self.assertIn("model.safetensors", self.convert(LLAMA, status=FAILED, preexec_fn=limit_file_size).stderr)
        self.assert_no_output()

    def test_an_interruption_leaves_nothing(self):
        self.make_zeros(LARGE)
        for number in (signal.SIGINT, signal.SIGTERM):
            with self.subTest(number.name):
                process = self.start_writing("convert")
                process.send_signal(number)
                self.assertEqual(process.wait(TIME_LIMIT), -number)
                self.assert_no_output()

    def test_a_file_that_is_put_in_the_output_meanwhile_is_kept(self):
        self.make_zeros(LARGE // 2)
        self.convert(LLAMA)
        process = self.start_writing("convert", "--overwrite")
        (self.out / "scores.json").write_text("{}")
        before = read_files(self.out)
        self.assertEqual(process.wait(TIME_LIMIT), BAD_INPUT)
        self.assertEqual(list(self.out.parent.iterdir()), [self.out])
        self.assert_same(read_files(self.out), before)

    def test_an_interrupted_sync_leaves_nothing(self):
        self.make_zeros(LARGE // 4)
        process = self.start_writing("sync")
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.wait(TIME_LIMIT), -signal.SIGINT)
        self.assert_no_output()

    def test_what_a_killed_process_leaves_is_no_checkpoint(self):
        self.make_zeros(LARGE)
        process = self.start_writing("convert")
        process.kill()
        process.wait(TIME_LIMIT)
        (draft,) = self.out.parent.iterdir()
        self.assertRegex(draft.name, r"^out\.partial-")
        self.reshard("inspect", draft, status=BAD_INPUT)


class ProgressTest(ProgramTest):
    def test_a_terminal_shows_it_and_is_left_clear(self):
        self.assertRegex(self.on_terminal("convert", LLAMA, "--to", "hf", "-o", self.out), r"100% .* of .*\r\x1b\[K$")

    def test_a_log_gets_none(self):
        self.assertEqual(self.convert(LLAMA).stderr, "")
