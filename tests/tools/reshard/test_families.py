"""The table of families, and the files that add to it."""

import json
import os
import shutil

from support import BAD_INPUT, CHECKPOINTS, MODELS, ROOT, ProgramTest, Tensor, read_config, read_tensors

MTP_COPIES = ("--exclude", "model.layers.3.embed_tokens.*", "--exclude", "model.layers.3.shared_head.head.*")


def file_of(*families):
    return {"format": "reshard-families", "version": 1, "families": list(families)}


def modules(**names):
    return [{"role": role, "name": name} for role, name in names.items()]


class BuiltInFamilies(ProgramTest):
    def test_each_has_the_tensors_that_transformers_saved(self):
        for model in MODELS.iterdir():
            with self.subTest(model.name):
                self.reshard("sync", model, "--from", "megatron:tp=2", "--to", "hf", "-o", self.out, "--overwrite")
                self.assert_same(read_tensors(self.out), read_tensors(model))
                planned = self.json_of("plan", model, "--from", "megatron:tp=2", "--to", "hf")
                self.assertEqual(planned["tensors"], len(read_tensors(model)))

    def test_flags_and_defaults_decide_which_tensors_there_are(self):
        for model, flag, name in (
            ("qwen2_moe", "qkv_bias", "q_proj.bias"),
            ("glm4_moe", "attention_bias", "q_proj.bias"),
            ("glm4_moe", "use_qk_norm", "q_norm.weight"),
        ):
            variant = self.make_variant(flag, model, config={flag: False})
            self.assert_refused(variant, mentions=rf"{name[1:]} is stored, but the model")
        self.convert(self.make_variant("as-on-the-hub", "qwen2_moe", config={"qkv_bias": None}))

    def test_kimi_k2_is_cut_as_deepseek_is(self):
        kimi = self.make_variant("kimi", "deepseek_v3", config={"model_type": "kimi_k2"})
        self.reshard("sync", kimi, "--from", "megatron:tp=2,ep=2,etp=1", "--to", "vllm:tp=2", "-o", self.scratch / "k")
        self.convert(MODELS / "deepseek_v3", to="vllm:tp=2")
        self.assert_same(read_tensors(self.scratch / "k", "*-1-*"), read_tensors(self.out, "*-1-*"))

    def test_without_shared_experts_transformers_saves_empty_ones(self):
        hub = read_tensors(MODELS / "deepseek_v3")
        empty = {
            name: Tensor("BF16", [26, 0] if "down_proj" in name else [0, 26], b"") for name in hub if "shared" in name
        }
        for case, tensors in (("empty", empty), ("absent", dict.fromkeys(empty))):
            model = self.make_variant(case, "deepseek_v3", tensors, {"n_shared_experts": 0})
            self.reshard("sync", model, "--from", "megatron:tp=2", "--to", "hf", "-o", self.out)
            got = {name: tensor for name, tensor in read_tensors(self.out).items() if tensor.data}
            self.assert_same(got, {name: hub[name] for name in hub if name not in empty})
            self.reshard("convert", model, "--to", "vllm:tp=2", "-o", self.scratch / f"{case}-vllm")
            self.reshard("verify", model, self.scratch / f"{case}-vllm")
            shutil.rmtree(self.out)

    def test_mtp_layers_go_from_megatron_to_hf(self):
        model = CHECKPOINTS / "mtp--safetensors"
        self.reshard("sync", model, "--from", "megatron:tp=2,pp=3,mtp=1", "--to", "hf", "-o", self.out, *MTP_COPIES)
        copies = {"model.layers.3.embed_tokens.weight", "model.layers.3.shared_head.head.weight"}
        wanted = {name: tensor for name, tensor in read_tensors(model).items() if name not in copies}
        self.assert_same(read_tensors(self.out), wanted)
        self.assertEqual(self.json_of("plan", model, "--from", "megatron:mtp=1", "--to", "hf")["tensors"], len(wanted))
        self.reshard("bench", MODELS / "glm4_moe", "--from", "megatron:pp=2,mtp=2", "--to", "hf")
        refused = self.reshard("plan", model, "--from", "megatron:mtp=1", "--to", "vllm", status=BAD_INPUT)
        self.assertIn("'vllm': it has a place for 0 MTP layers, and the model has 1", refused.stderr)


class UsersFamilies(ProgramTest):
    def listing(self, *files):
        paths = [self.scratch / f"families{index}.json" for index in range(len(files))]
        for path, file in zip(paths, files, strict=True):
            path.write_bytes(file if isinstance(file, bytes) else json.dumps(file).encode())
        return {"env": os.environ | {"RESHARD_FAMILIES": ":".join(map(str, paths))}}

    def test_a_family_with_its_own_names_is_read_from_megatron(self):
        config = self.scratch / "config.json"
        config.write_text(
            json.dumps(read_config(MODELS / "qwen2") | {"model_type": "ours", "tie_word_embeddings": None})
        )
        source = (CHECKPOINTS / "qwen2--megatron-pp2-vpp2", "--config", config)
        self.assert_refused(*source, mentions="the model_type is 'ours'.*RESHARD_FAMILIES")

        base = {"model_type": "base", "like": "qwen2", "defaults": {"tie_word_embeddings": True}}
        ours = {"model_type": "ours", "like": "base", "mlp": modules(gate="ffn.w1", down="ffn.w2", up="ffn.w3")}
        listed = self.listing(file_of(base), file_of(ours))
        self.convert(*source, **listed)
        wanted = read_tensors(MODELS / "qwen2")
        for old, new in (("gate", "w1"), ("down", "w2"), ("up", "w3")):
            wanted = {name.replace(f"mlp.{old}_proj", f"ffn.{new}"): tensor for name, tensor in wanted.items()}
        self.assert_same(read_tensors(self.out), wanted)
        refused = self.reshard("plan", config, "--from", "hf", "--to", "vllm", status=BAD_INPUT, **listed)
        self.assertIn("ours", refused.stderr)

    def test_stacked_experts_get_the_names_of_the_family(self):
        model = self.make_variant("renamed", "mixtral", config={"model_type": "ours"})
        roles = {"w1": "expert_gate", "w2": "expert_down", "w3": "expert_up"}
        for parent, router in ("moe.experts", "moe.gate"), ("mlp.experts", "mlp.gate"):
            mixture = modules(router=router, **{role: f"{parent}.{{}}.{role}" for role in roles.values()})
            listed = self.listing(file_of({"model_type": "ours", "like": "mixtral", "mixture": mixture}))
            self.convert(CHECKPOINTS / "mixtral--fsdp2-s3", "--config", model / "config.json", "--overwrite", **listed)
            wanted = read_tensors(MODELS / "mixtral")
            renames = {"block_sparse_moe.gate": router, "block_sparse_moe.experts": parent}
            for old, new in (renames | roles).items():
                wanted = {name.replace(old, new): tensor for name, tensor in wanted.items()}
            self.assert_same(read_tensors(self.out), wanted)

    def test_a_new_name_for_a_family_suits_its_engines(self):
        model = self.make_variant("renamed", "llama", config={"model_type": "ours"})
        self.convert(model, to="vllm:tp=2", **self.listing(file_of({"model_type": "ours", "like": "llama"})))
        self.reshard("verify", self.out, MODELS / "llama")

    def test_a_file_replaces_a_built_in_family(self):
        listed = self.listing(file_of({"model_type": "llama", "like": "qwen3"}))
        self.assertIn("is missing", self.convert(MODELS / "llama", status=BAD_INPUT, **listed).stderr)

    def test_the_first_releases_table_is_such_a_file(self):
        built_in = (ROOT / "backends/models/version1/families.json").read_bytes()
        self.convert(MODELS / "glm4_moe", **self.listing(b"\xef\xbb\xbf" + built_in))

    def test_a_bad_file_is_refused_with_the_place_and_the_cause(self):
        def like(**fields):
            return file_of({"model_type": "ours", "like": "qwen3_moe"} | fields)

        mlp = modules(gate="g", up="u", down="d")
        for file, cause in (
            (b"", "parse error"),
            (b'{"format": "reshard-families",}', "line 1, column 31"),
            ([], "it does not start like a file of families"),
            (file_of() | {"version": 3, "new": 0}, "its version is 3, and this release reads versions 1 and 2"),
            (file_of() | {"families": {}}, "'families' must be a list"),
            (file_of(3), "families[0]: expected an object, not number"),
            (file_of({"model_type": "ours"}), "family 'ours': 'architecture' must be a string"),
            (file_of({"model_type": "ours", "architecture": "Ours"}), "its attention must have"),
            (file_of(*like()["families"] * 2), "the family 'ours' is given twice"),
            (like(model_type="ours "), "model_type: a name must be 1 to 256 letters"),
            (like(like="lama"), "it is like 'lama', but the families before it are deepseek_v3, "),
            (like(atention=[]), "there is no field 'atention'"),
            (like(mtp=1), "'mtp' must be true or false"),
            (like(defaults={"head_dim": "64"}), 'defaults: head_dim: expected a whole number, not "64"'),
            (like(mlp=[], mixture=[]), "neither an 'mlp' nor a 'mixture'"),
            (like(norms=[]), "it has no 'norms'"),
            (like(mlp=modules(q="q")), "mlp[0]: there is no role 'q' here; the roles are gate, up, down"),
            (like(mlp=mlp[:2]), "it has the role up, but not down"),
            (like(mlp=mlp + mlp[:1]), "the role gate is given twice"),
            (like(mlp=modules(gate="g", up="g", down="d")), "the name 'g' is given twice"),
            (like(mlp=modules(gate="g.weight")), "leave out the .weight"),
            (like(mlp=modules(gate="g{}")), "the names of routed experts, and no others, have {}"),
            (like(mixture=modules(expert_up="up")), "the names of routed experts, and no others, have {}"),
            (like(mixture=modules(expert_up="{}.{:n}")), "'{}.{:n}' is not the name of a module"),
            (like(mlp=[mlp[0] | {"bias": True}, *mlp[1:]]), "gate and up must have the same 'bias'"),
            (like(mlp=[mlp[0] | {"bias": "true"}]), "'bias' must be true or false, without quotes"),
            (like(mlp=[mlp[0] | {"if": "gated"}]), "can have an 'if'"),
        ):
            with self.subTest(cause):
                error = self.convert(MODELS / "llama", status=BAD_INPUT, **self.listing(file)).stderr
                self.assertIn(f"RESHARD_FAMILIES: {self.scratch}/families0.json: ", error)
                self.assertIn(cause, error)
        missing = self.convert(MODELS / "llama", status=BAD_INPUT, env=os.environ | {"RESHARD_FAMILIES": "lost.json"})
        self.assertRegex(missing.stderr, "RESHARD_FAMILIES: .*lost.json")
        self.assert_no_output()
