"""The config and small files of an output describe the model that was trained."""

import json
import math

from support import BAD_INPUT, MODELS, ProgramTest, Tensor, floats, read_config, read_files, read_tensors

LLAMA = MODELS / "llama"
WEIGHTS = read_tensors(LLAMA)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TOKENS, WIDTH = WEIGHTS[EMBEDDING].shape
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}


def rows(count):
    return Tensor("BF16", [count, WIDTH], b"\x80\x3f" * count * WIDTH)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def tokenizer(*added):
    listed = [{"id": 2 + index, "content": text} for index, text in enumerate(added)]
    return {"added_tokens": listed, "model": {"vocab": {"a": 0, "added_tokens": 1}}}


class ArchitectureTest(ProgramTest):
    def test_a_classifier_gets_its_class_and_labels(self):
        for named, head, wanted, labels in (
            ("LlamaForCausalLM", {"score.weight": rows(1), "score.bias": floats(1)}, "Token", 1),
            ("FSDPLlamaForCausalLM", {"score.weight": rows(3)}, "Sequence", 3),
            ("RewardModel", {"score.weight": rows(1)}, "Sequence", 1),
        ):
            model = self.make_variant(named, "llama", {HEAD: None} | head, {"architectures": [named]})
            for words in ((), ("--like", LLAMA)):
                self.convert(model, "--overwrite", *words)
                config = read_config(self.out)
                self.assertEqual(config["architectures"], [f"LlamaFor{wanted}Classification"])
                self.assertEqual(len(config["id2label"]), labels)
                self.assertEqual(read_tensors(self.out).keys(), read_tensors(model).keys())

    def test_a_language_model_with_a_second_head_stays_one(self):
        for tied in (False, True):
            tensors = {HEAD: WEIGHTS[EMBEDDING], "score.weight": rows(1)}
            self.convert(self.make_variant(str(tied), "llama", tensors, {"tie_word_embeddings": tied}), "--overwrite")
            self.assertEqual(read_config(self.out)["architectures"], ["LlamaForCausalLM"])

    def test_fsdps_prefix_goes_and_infinity_stays(self):
        config = {"architectures": ["FSDPLlamaForCausalLM"], "time_step_limit": [0.0, math.inf]}
        model = self.make_variant("model", "llama", config=config)
        for to in ("hf", "vllm:tp=1"):
            self.convert(model, "--overwrite", to=to)
            self.assertEqual(read_config(self.out)["architectures"], ["LlamaForCausalLM"])
            self.assertEqual(read_config(self.out)["time_step_limit"], [0.0, math.inf])


class TrainedSettingsTest(ProgramTest):
    def merged(self, base, run, files=({}, {})):
        """The output's config, and the lines that say what was kept."""
        number = len(list(self.scratch.iterdir()))
        folders = [
            self.make_model(f"{name}{number}", {"w": floats(1)}, {"dtype": "float32"} | config)
            for name, config in (("base", base), ("run", run))
        ]
        for folder, some in zip(folders, files, strict=True):
            write(folder, some)
        lines = self.convert(folders[1], "--like", folders[0], "--overwrite").stdout.splitlines()[2:-1]
        config = read_config(self.out)
        del config["dtype"]
        return config, [line.removeprefix("kept from the run: ") for line in lines]

    def test_changes_are_kept_and_listed(self):
        config, lines = self.merged(
            {"eos_token_id": 1, "bos_token_id": 0, "use_cache": True, "auto_map": {}},
            {"eos_token_id": [1, 5], "bos_token_id": None, "use_cache": False, "sliding_window": 8},
        )
        self.assertEqual(
            config, {"eos_token_id": [1, 5], "bos_token_id": 0, "use_cache": True, "auto_map": {}, "sliding_window": 8}
        )
        self.assertEqual(
            lines,
            [
                "eos_token_id is [1,5] in config.json, and 1 in the base model",
                "sliding_window is 8 in config.json, and not set in the base model",
            ],
        )

    def test_another_spelling_is_no_change(self):
        for base, run in (
            ({"rope_theta": 100}, {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}}),
            (
                {"rope_theta": 100, "rope_scaling": {"type": "yarn"} | YARN},
                {"rope_parameters": {"rope_theta": 100, "rope_type": "yarn"} | YARN},
            ),
            (
                {"rope_theta": 100, "rope_scaling": {"type": "mrope", "mrope_section": [1]}},
                {"text_config": {"rope_parameters": {"rope_theta": 100, "rope_type": "default", "mrope_section": [1]}}},
            ),
            (
                {"rope_theta": 1, "rope_scaling": {"type": "su", "factor": 4.0}} | YARN,
                {"rope_parameters": {"rope_theta": 1, "rope_type": "longrope"} | YARN} | YARN,
            ),
            ({"layer_types": ["mamba", "attention"]}, {"layer_types": ["linear_attention", "full_attention"]}),
            ({"eos_token_id": [1, 106]}, {"eos_token_id": 1}),
            ({"limit": [math.inf]}, {"limit": [{"__float__": "Infinity"}]}),
        ):
            self.assertEqual(self.merged(base, run), (base, []))

    def test_a_change_gets_the_bases_spelling(self):
        scaling = {"rope_type": "yarn"} | YARN
        for base, run, wanted in (
            (
                {"rope_theta": 100, "rope_scaling": None},
                {"rope_parameters": {"rope_theta": 500} | scaling},
                {"rope_theta": 500, "rope_scaling": scaling},
            ),
            (
                {"rope_theta": 100, "rope_local_base_freq": 10},
                {"rope_parameters": {"full_attention": {"rope_theta": 100}, "sliding_attention": {"rope_theta": 20}}},
                {"rope_theta": 100, "rope_local_base_freq": 20},
            ),
            ({"rope_parameters": {"rope_theta": 100}}, {"rope_theta": 500}, {"rope_theta": 500, "rope_scaling": None}),
            ({"text_config": {"a": 1}, "b": 1}, {"a": 2}, {"text_config": {"a": 2}, "b": 1}),
            ({"a": 1, "b": 1}, {"text_config": {"a": 2}, "a": None}, {"a": 2, "b": 1}),
        ):
            self.assertEqual(self.merged(base, run)[0], wanted)

    def test_generation_settings(self):
        name = "generation_config.json"
        base = {"eos_token_id": [1, 2], "top_k": 20}
        for run, wanted in (
            ({"eos_token_id": 1, "transformers_version": "5"}, {"eos_token_id": 1, "top_k": 20}),
            ({"eos_token_id": 1, "_from_model_config": True}, base),
            ({"eos_token_id": 5, "_from_model_config": True}, {"eos_token_id": 5, "top_k": 20}),
        ):
            self.merged({"eos_token_id": 1}, {}, ({name: base}, {name: run}))
            self.assertEqual(json.loads((self.out / name).read_text()), wanted)

    def test_the_bases_tokenizer_changes_no_more_than_the_run_did(self):
        settings = {"chat_template": "{{ a }}", "eos_token": {"content": "<end>"}}
        older = {
            "tokenizer.json": tokenizer("<end>"),
            "tokenizer_config.json": settings,
            "special_tokens_map.json": {"eos_token": "<end>"},
            "preprocessor_config.json": {"size": 1},
        }
        newer = {
            "tokenizer.json": tokenizer("<end>") | {"version": "2"},
            "tokenizer_config.json": {"eos_token": "<end>"},
            "chat_template.jinja": "{{ a }}",
        }
        grown = {"tokenizer.json": tokenizer("<end>", "<tool>")}
        tools = {"additional_chat_templates/tools.jinja": "{{ b }}"}
        for change, listed, differences in (
            ({}, [], {}),
            (grown, ["the tokenizer"], newer | grown | {"special_tokens_map.json": None}),
            (
                {"tokenizer_config.json": {"eos_token": "a"}},
                ['the tokenizer\'s eos_token, "a"'],
                {"tokenizer_config.json": settings | {"eos_token": "a"}, "special_tokens_map.json": {"eos_token": "a"}},
            ),
            (
                {"chat_template.jinja": "{{ b }}"},
                ["the chat template 'default'"],
                {"chat_template.jinja": "{{ b }}", "tokenizer_config.json": settings | {"chat_template": "{{ b }}"}},
            ),
            (tools, ["the chat template 'tools'"], tools | {"chat_template.jinja": "{{ a }}"}),
        ):
            self.assertEqual(self.merged({}, {}, (older, newer | change))[1], listed)
            got = {
                name: data.decode() if name.endswith(".jinja") else json.loads(data)
                for name, data in read_files(self.out).items()
                if name not in ("config.json", "model.safetensors")
            }
            self.assertEqual(got, {name: content for name, content in (older | differences).items() if content})

    def test_a_larger_vocabulary_brings_its_tokenizer_and_keeps_the_bases_template(self):
        run = {"tokenizer.model": "more", "tokenizer_config.json": {}}
        base = {"tokenizer.model": "fewer", "tokenizer_config.json": {"chat_template": "{{ a }}"}}
        self.merged({"vocab_size": 2}, {"vocab_size": 3}, (base, run))
        self.assertEqual((self.out / "tokenizer.model").read_text(), "more")
        self.assertEqual((self.out / "chat_template.jinja").read_text(), "{{ a }}")

    def test_a_templates_name_is_no_path(self):
        run = self.make_variant("run", "llama")
        write(run, {"tokenizer_config.json": {"chat_template": [{"name": "../../a", "template": "b"}]}})
        self.assert_refused(run, "--like", LLAMA, mentions="cannot be the name of a chat template")

    def test_defaults_of_another_release_are_left_out(self):
        base = {"transformers_version": "4.51.0"}
        config, lines = self.merged(base, {"transformers_version": "5.0.0", "n_routed_experts": 8, "pad_token_id": 3})
        self.assertEqual(config, base | {"pad_token_id": 3})
        self.assertRegex(lines[-1], "^left out of config.json.*: n_routed_experts$")

    def test_only_a_config_of_this_model_is_followed(self):
        self.convert(self.make_model("notes", WEIGHTS, {"learning_rate": 1}), "--like", LLAMA)
        self.assertEqual(read_config(self.out), read_config(LLAMA))
        other = self.make_variant("other", "llama", config={"model_type": "gemma", "architectures": ["Gemma"]})
        self.assertIn("'gemma'", self.convert(other, "--like", LLAMA, "--overwrite", status=BAD_INPUT).stderr)

    def test_a_damaged_tokenizer_is_named(self):
        run = self.make_variant("run", "llama")
        for content in ('{"added_tokens": [', {"added_tokens": [1]}, "[]"):
            write(run, {"tokenizer.json": content})
            self.assert_refused(run, "--like", LLAMA, mentions="run/tokenizer.json: ")


class TrainedShapesTest(ProgramTest):
    def test_a_larger_vocabulary(self):
        grown = dict.fromkeys((EMBEDDING, HEAD), rows(TOKENS + 3))
        self.assert_refused(self.make_variant("stale", "llama", grown), mentions="vocab_size")
        run = self.make_variant("run", "llama", grown, {"vocab_size": TOKENS + 3})
        base = self.make_variant("base", "llama", {"draft.lm_head.weight": rows(TOKENS)})
        self.assert_refused(run, "--like", base, "--dropped", "copy", mentions=f"draft.* for {TOKENS} tokens")
        self.convert(run, "--like", LLAMA)
        self.assert_same(read_tensors(self.out), WEIGHTS | grown)
        self.assertEqual(read_config(self.out)["vocab_size"], TOKENS + 3)

    def test_a_head_that_was_untied_or_tied(self):
        tied = self.make_variant("tied", "llama", {HEAD: None}, {"tie_word_embeddings": True})
        for run, base in ((LLAMA, tied), (tied, LLAMA)):
            self.convert(run, "--like", base, "--overwrite")
            self.assert_same(read_tensors(self.out), read_tensors(run))
            self.assertEqual(read_config(self.out)["tie_word_embeddings"], run == tied)

    def test_a_text_only_run_gets_the_bases_prefix(self):
        run = self.make_model("run", {"model.a.weight": floats(1)})
        base = self.make_model(
            "base", {"model.text.a.weight": floats(0), "tower.weight": floats(2)}, {"text_config": {}}
        )
        self.convert(run, "--like", base, "--dropped", "copy")
        self.assert_same(read_tensors(self.out), {"model.text.a.weight": floats(1), "tower.weight": floats(2)})
