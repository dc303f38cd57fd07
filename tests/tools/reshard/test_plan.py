"""`plan`: its figures, and its page."""

import json
import os
import re
import shutil
import subprocess
import unittest
from html import unescape

from support import BAD_INPUT, MODELS, TIME_LIMIT, ProgramTest, read_tensors

LLAMA = MODELS / "llama"
PAIR = ("--from", "fsdp2:shard=3", "--to", "vllm:tp=2")
BROWSER = shutil.which("chromium")


def total(flows):
    return sum(flow["bytes"] for flow in flows)


class FiguresTest(ProgramTest):
    def test_whole_tensors_move_once(self):
        size = sum(len(tensor.data) for tensor in read_tensors(LLAMA).values())
        plan = self.json_of("plan", LLAMA / "config.json", "--from", "fsdp2:shard=3", "--to", "hf")
        self.assertEqual(plan["tensors"], len(read_tensors(LLAMA)))
        self.assertEqual([flow["bytes"] for flow in plan["flows"]], plan["source"]["bytes_by_rank"])
        self.assertEqual((plan["bytes_moved"], plan["bytes_if_gathered"]), (size, size))
        self.assertEqual(plan["bytes_between_processes"], size - plan["source"]["bytes_by_rank"][0])

    def test_a_ranks_memory_is_what_convert_writes_for_it(self):
        self.convert(LLAMA, to="vllm:tp=2")
        shards = [read_tensors(self.out, f"model-rank-{rank}-*") for rank in (0, 1)]
        written = [sum(len(tensor.data) for name, tensor in shard.items() if "_scale" not in name) for shard in shards]
        self.assertEqual(self.json_of("plan", LLAMA, *PAIR)["target"]["bytes_by_rank"], written)

    def test_one_ranks_plan_is_its_part_of_the_whole(self):
        whole = self.json_of("plan", LLAMA, *PAIR)
        part = self.json_of("plan", LLAMA, *PAIR, "--rank", 1)
        self.assertEqual(part["flows"], [flow for flow in whole["flows"] if flow["target_rank"] == 1])
        self.assertEqual(part["bytes_moved"], total(part["flows"]))

    def test_separate_placement_sends_everything_between_processes(self):
        plan = self.json_of("plan", LLAMA, *PAIR, "--placement", "separate")
        self.assertEqual(plan["bytes_between_processes"], total(plan["flows"]))

    def test_it_says_how_fsdp_holds_experts(self):
        def words(model, keys=""):
            return "plan", MODELS / model, "--from", f"fsdp2:shard=2{keys}", "--to", "hf"

        for keys, form, release in ("", "separate", 4), (",experts=stacked", "stacked", 5):
            self.assertIn(f"{form} experts, as in transformers {release}", self.reshard(*words("mixtral", keys)).stdout)
            self.assertEqual(self.json_of(*words("mixtral", keys))["source"]["experts"], form)
            self.assertNotIn("experts", self.json_of(*words("llama", keys))["source"])

    def test_an_illegal_pair_or_rank_is_refused(self):
        done = self.reshard("plan", LLAMA, "--from", "megatron:tp=3", "--to", "hf", status=BAD_INPUT)
        self.assertIn("megatron:tp=3", done.stderr)
        self.assertIn("no rank 2", self.reshard("plan", LLAMA, *PAIR, "--rank", 2, status=BAD_INPUT).stderr)


class LinksTest(ProgramTest):
    SIZE = sum(len(tensor.data) for tensor in read_tensors(LLAMA).values())

    def plan(self, source, target, gpus, *words, rate="8Mbit"):
        hosts = ("--gpus-per-host", gpus, "--link-rate", rate)
        return self.json_of("plan", LLAMA, "--from", source, "--to", target, *hosts, *words)

    def loads(self, plan, direction):
        return [link["bytes"] for link in plan["links"] if link["direction"] == direction]

    def test_a_host_that_takes_from_several_is_limited_by_its_downlink(self):
        plan = self.plan("fsdp2:shard=3", "hf", 2, "--placement", "separate")
        first, second, third = plan["source"]["bytes_by_rank"]
        self.assertEqual(self.loads(plan, "uplink"), [first + second, third, 0])
        self.assertEqual(self.loads(plan, "downlink"), [0, 0, self.SIZE])
        seconds = self.SIZE / 1e6
        busiest = {"host": 2, "direction": "downlink", "bytes": self.SIZE, "seconds": seconds}
        self.assertEqual((plan["busiest_link"], plan["least_seconds"]), (busiest, seconds))
        self.assertEqual((plan["hosts"], plan["bytes_between_hosts"]), (3, self.SIZE))

    def test_the_busiest_link_is_the_one_that_takes_longest(self):
        plan = self.plan("fsdp2:shard=3", "hf", 2, "--placement", "separate", "--target-link-rate", "1Gbit")
        self.assertEqual((plan["busiest_link"]["host"], plan["busiest_link"]["direction"]), (0, "uplink"))
        self.assertEqual(plan["least_seconds"], sum(plan["source"]["bytes_by_rank"][:2]) / 1e6)

    def test_replicas_pass_bytes_on_and_a_host_gets_them_once(self):
        plan = self.plan("hf", "vllm:dp=6", 1, "--placement", "separate", "--target-gpus-per-host", 2)
        one = self.plan("hf", "vllm", 1, "--placement", "separate")["bytes_moved"]
        self.assertEqual(self.loads(plan, "uplink"), [one, one, one, 0])
        self.assertEqual(self.loads(plan, "downlink"), [0, one, one, one])

    def test_colocated_ranks_send_only_what_their_host_lacks(self):
        plan = self.plan("fsdp2:shard=4", "hf", 2)
        far = sum(plan["source"]["bytes_by_rank"][2:])
        self.assertEqual((self.loads(plan, "uplink"), self.loads(plan, "downlink")), ([0, far], [far, 0]))

    def test_a_replica_on_the_readers_host_is_preferred(self):
        plan = self.plan("fsdp2:shard=2,replicate=2", "vllm:tp=4", 2)
        self.assertGreater(plan["bytes_between_processes"], 0)
        self.assertEqual((plan["hosts"], plan["busiest_link"], plan["least_seconds"]), (2, None, 0))

    def test_units_are_decimal_and_a_byte_has_eight_bits(self):
        for rate in ("2000Mbit", "2Gbit/s", "0.002Tbit", "250MB", ".25GB/s"):
            with self.subTest(rate):
                plan = self.plan("hf", "hf", 1, "--placement", "separate", rate=rate)
                self.assertAlmostEqual(self.SIZE / plan["least_seconds"], 250e6, delta=1)

    def test_the_text_names_the_link_and_the_time(self):
        words = ("plan", LLAMA, "--from", "fsdp2:shard=2", "--to", "hf", "--link-rate", "1MB", "--gpus-per-host")
        wanted = f"at least {self.SIZE / 1e6:.4g} s: the busiest link is host 2's downlink"
        self.assertIn(wanted, self.reshard(*words, 1, "--placement", "separate").stdout)
        self.assertIn("no link carries anything", self.reshard(*words, 2).stdout)

    def test_bad_rates_and_counts_are_refused(self):
        rates = ("400", "Gbit", "10Gb", "0Gbit", "-1Gbit", "1.2.3Gbit", "infGbit", "9" * 305 + "Tbit")
        hosts = ("--gpus-per-host", 2, "--link-rate", "1Gbit")
        for words, message in (
            *((("--gpus-per-host=2", f"--link-rate={rate}"), f"--link-rate: '{rate}'") for rate in rates),
            *((("--link-rate=1Gbit", f"--gpus-per-host={n}"), f"--gpus-per-host: '{n}'") for n in (0, -8, 1.5, 2**32)),
            (hosts[:2], "requires --link-rate"),
            (hosts[2:], "requires --gpus-per-host"),
            (("--placement", "separate", "--target-link-rate", "1Gbit"), "requires --link-rate"),
            ((*hosts, "--target-link-rate", "1Gbit"), "--target-link-rate needs --placement separate"),
            ((*hosts, "--target-gpus-per-host", 4), "--target-gpus-per-host needs --placement separate"),
            ((*hosts, "--rank", 0), "excludes"),
        ):
            with self.subTest(words):
                self.assertIn(message, self.reshard("plan", LLAMA, *PAIR, *words, status=BAD_INPUT).stderr)


class PageTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.config = self.scratch / "</script><b>{{plan}} & é/config.json"
        self.config.parent.mkdir(parents=True)
        shutil.copy(LLAMA / "config.json", self.config)
        self.page = self.scratch / "plan.html"
        self.plan = self.json_of("plan", self.config, *PAIR, "--html", self.page)

    def test_it_needs_no_other_file(self):
        self.assertNotRegex(self.page.read_text(), r"\b(src|href)=|url\(|@import|https?:")

    def test_its_data_is_the_plan_whatever_the_path_holds(self):
        data = json.loads(re.search(r'id="plan">(.*?)</script', self.page.read_text())[1])
        self.assertEqual((data["config"], data["bytes_moved"]), (str(self.config), self.plan["bytes_moved"]))

    def test_an_interleaved_tensor_keeps_its_own_shape(self):
        sizes = {"hidden_size": 8, "intermediate_size": 6, "num_local_experts": 3, "vocab_size": 16, "head_dim": 4}
        counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
        self.config.write_text(json.dumps({"model_type": "gpt_oss", **sizes, **counts}))
        self.reshard("plan", self.config, "--from", "megatron:tp=2", "--to", "hf", "--html", self.page)
        data = json.loads(re.search(r'id="plan">(.*?)</script', self.page.read_text())[1])
        for side in "source", "target":
            (form,) = (form for form in data[side]["forms"] if form["shape"] == [3, 8, 12])
            self.assertEqual((form["interleave"], len(form["begins"])), ([2, 2], 4))

    def test_it_replaces_only_a_page_or_an_empty_file(self):
        (self.scratch / "index.html").write_text("<!doctype html><title>My results</title>")
        (self.scratch / "link.html").symlink_to(self.config)
        for path in self.config, self.scratch / "index.html", self.scratch / "link.html":
            before = path.read_bytes()
            done = self.reshard("plan", self.config, *PAIR, "--html", path, status=BAD_INPUT)
            self.assertIn(f"{path.name} exists, and is not a page", done.stderr)
            self.assertEqual(path.read_bytes(), before)
        self.out.touch()
        for path in self.page, self.out:
            self.reshard("plan", LLAMA, *PAIR, "--html", path)
            self.assertIn(str(LLAMA), path.read_text())
        self.assertIn("<!doctype html>", self.reshard("plan", LLAMA, *PAIR, "--html", "/dev/stdout").stdout)

    def test_a_page_that_cannot_be_made_is_an_error(self):
        done = self.reshard("plan", LLAMA, *PAIR, "--html", self.scratch / "nowhere/plan.html", status=BAD_INPUT)
        self.assertIn("nowhere/plan.html", done.stderr)

    @unittest.skipUnless(BROWSER, "chromium is not installed")
    def test_a_browser_draws_the_linked_tensor_and_every_chart(self):
        name = "model.layers.1.self_attn.q_proj.weight"
        options = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        if os.geteuid() == 0:
            options.append("--no-sandbox")  # It does not start as root otherwise.
        words = [BROWSER, *options, f"--user-data-dir={self.out}", "--dump-dom", f"{self.page.as_uri()}#{name}"]
        page = subprocess.run(words, capture_output=True, text=True, timeout=TIME_LIMIT, check=True).stdout

        self.assertEqual(unescape(re.search(r'id="model">([^<]*)<', page)[1]), f"reshard plan for {self.config}")
        self.assertIn(f'id="tensor-name">{name}<', page)
        rows, columns = read_tensors(LLAMA)[name].shape
        self.assertIn(f"<td>[{rows // 2}:{rows}, 0:{columns}]</td><td>rank 1</td>", page)
        # A canvas gets its height when it is drawn: two cuts, the traffic and four bar charts.
        self.assertEqual(len(re.findall(r"<canvas [^>]*height=", page)), 7)
