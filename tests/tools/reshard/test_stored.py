"""What users have stored. Neither these files nor these digests may ever change."""

import json
import os
import shutil

from support import BAD_INPUT, CHECKPOINTS, MODELS, ROOT, ProgramTest

SHARDS = ROOT / "tests/data/shards"


class StoredTest(ProgramTest):
    def digest_of(self, folder):
        return self.json_of("inspect", folder, "--digest", "--compare-replicas")["digest"]

    def test_engine_shards_have_the_weights_that_they_were_written_from(self):
        for folder, digest in (
            (SHARDS / "vllm-dp2-pp2", "1:e8d824aa91a47f24"),
            (SHARDS / "sglang-tp2", "1:e8d824aa91a47f24"),
            (SHARDS / "vllm-fp8", "1:a73871645f9b66b4"),
            (CHECKPOINTS / "mixtral--vllm-tp2", "1:c587016d5c5a816f"),
        ):
            with self.subTest(folder.name):
                self.assertEqual(self.digest_of(folder), digest)
                self.convert(folder, "--overwrite")
                self.assertEqual(self.digest_of(self.out), digest)

    def test_shards_of_a_later_version_are_refused(self):
        manifest = shutil.copytree(SHARDS / "sglang-tp2", self.scratch / "later") / "reshard.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 1000}))
        self.assertRegex(self.reshard("inspect", manifest.parent, status=BAD_INPUT).stderr, "version.*1000")

    def test_digests_of_rare_types_and_of_block_fp8(self):
        self.assertEqual(self.digest_of(CHECKPOINTS / "odd--safetensors"), "1:d4ea66f3f94323cf")
        self.convert(MODELS / "llama", "--dtype", "fp8-block")
        self.assertEqual(self.digest_of(self.out), "1:5c1e9f02afed15e2")

    def test_a_file_of_families(self):
        listed = os.environ | {"RESHARD_FAMILIES": str(ROOT / "tests/data/families/version-1.json")}
        # Llama has 67. The first family ties the head, and the second has no bias on o_proj in its four layers.
        for model_type, tensors in ("smollm3", 66), ("seed_oss", 63):
            model = self.make_variant(
                model_type, "llama", config={"model_type": model_type, "tie_word_embeddings": None}
            )
            self.assertEqual(
                self.json_of("plan", model, "--from", "fsdp2", "--to", "hf", env=listed)["tensors"], tensors
            )
