"""What nvcc and ptxas make of the kernel. It needs no GPU."""

import os
import re
import subprocess
import unittest
from pathlib import Path

from fatbin import architectures_in

KERNEL = Path(os.environ["KERNEL"])
ARCHITECTURES = os.environ["ARCHITECTURES"].split(",")
MODULE = KERNEL.with_suffix(".ptx").read_text()
ENTRIES = {text.partition("(")[0]: text for text in MODULE.split(".entry ")[1:]}
PTX = ENTRIES["reshard_copy"]
# Nine pairs of fp32, bf16 and fp16, of which fp32 to fp32 is copied as bits; three 8-bit floats; and bits of 4 widths.
VECTOR_LOOPS = 15


def accesses(text):
    """The loads and stores of global memory, in order, each as "ld" or "st" and its width in bytes."""
    found = re.findall(r"\b(ld|st)\.global(?:\.nc)?(?:\.v(\d))?\.[busf](\d+)\b", text)
    return [(way, int(lanes or 1) * int(bits) // 8) for way, lanes, bits in found]


def innermost_storing_loops():
    """The text from each label to the last branch back to it, where that holds a store and no other such loop."""
    labels = {match[1]: match.start() for match in re.finditer(r"^(\$\w+):", PTX, re.MULTILINE)}
    ends = {labels[m[1]]: m.end() for m in re.finditer(r"\bbra(?:\.uni)?\s+(\$\w+);", PTX) if labels[m[1]] < m.start()}
    storing = [(start, end) for start, end in ends.items() if "st.global" in PTX[start:end]]
    return [
        PTX[start:end]
        for start, end in storing
        if not any(start < inner < end and inner_end <= end for inner, inner_end in storing)
    ]


class MachineCodeTest(unittest.TestCase):
    def test_the_hot_loops_move_16_bytes_at_a_time(self):
        loops = [loop for loop in map(accesses, innermost_storing_loops()) if ("st", 16) in loop]
        self.assertEqual(len(loops), VECTOR_LOOPS)
        for loop in loops:
            self.assertEqual({width for way, width in loop if way == "st"}, {16})
        # Only the rarer types have fewer than four in flight.
        in_flight = sorted(loop[: loop.index(("st", 16))].count(("ld", 16)) for loop in loops)
        self.assertEqual(in_flight, [1, 1, 1, 1, 2] + [4] * 10)

    def test_the_hot_loops_neither_divide_nor_add_to_memory(self):
        self.assertNotRegex(PTX, r"\b(div|rem)\.")
        self.assertIn("atom.global", PTX)
        for loop in innermost_storing_loops():
            self.assertNotRegex(loop, r"\b(atom|red)\.")

    def test_no_access_is_generic_or_local(self):
        self.assertEqual(
            set(re.findall(r"^\s*(?:@\S+\s+)?(?:ld|st|atom|red)\.(\w+)", MODULE, re.MULTILINE)),
            {"global", "param", "shared"},
        )

    def test_subnormals_are_not_flushed(self):
        self.assertIn("mul.rn.f32", PTX)
        self.assertNotIn(".ftz", MODULE)

    def test_each_product_sum_and_quotient_is_rounded_as_on_the_cpu(self):
        """ptxas may fuse only those that name no rounding."""
        arithmetic = set(re.findall(r"\b(?:add|sub|mul|mad|fma|div|rcp)(?:\.\w+)*\.f32", MODULE))
        self.assertEqual(arithmetic, {"add.rn.f32", "mul.rn.f32", "rcp.rn.f32"})

    def test_weights_are_transformed_16_bytes_at_a_time(self):
        self.assertLessEqual({("ld", 16), ("st", 16)}, set(accesses(ENTRIES["reshard_make"])))
        self.assertIn(("ld", 16), accesses(ENTRIES["reshard_amax"]))

    def test_nothing_spills_on_any_architecture(self):
        for architecture in ARCHITECTURES:
            with self.subTest(architecture):
                command = [
                    os.environ["PTXAS"],
                    "-v",
                    f"-arch=sm_{architecture}",
                    "-o",
                    os.devnull,
                    KERNEL.with_suffix(".ptx"),
                ]
                said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
                self.assertEqual(set(re.findall(r"(\d+) bytes (?:stack frame|spill)", said)), {"0"})
                used = dict(re.findall(r"entry function '(\w+)'.*?Used (\d+) registers", said, re.DOTALL))
                self.assertLessEqual(int(used.pop("reshard_make")), 128)
                self.assertLessEqual(max(map(int, used.values())), 80)

    def test_the_program_carries_each_architecture_and_links_to_no_cuda(self):
        image = KERNEL.with_suffix(".fatbin").read_bytes()
        program = Path(os.environ["RESHARD"])
        self.assertTrue(image in program.read_bytes())
        self.assertEqual(architectures_in(image), sorted(map(int, ARCHITECTURES)))
        needed = subprocess.run(["readelf", "--dynamic", program], capture_output=True, text=True, check=True).stdout
        self.assertNotRegex(needed, r"NEEDED.*(cuda|nccl)")


if __name__ == "__main__":
    unittest.main()
