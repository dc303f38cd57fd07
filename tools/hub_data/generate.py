"""Writes backends/models/hub/transformers.json anew, from the installed transformers. It takes a few minutes.

PYTHONPATH=adapters build/python/bin/python tools/hub_data/generate.py
"""

import json
from pathlib import Path

import transformers
from architectures import classes_by_type, entry_of

from reshard._trainers.torch.hub_corrections import Data
from reshard._trainers.torch.hub_rules import rules_of

PATH = Path(__file__).resolve().parents[2] / "backends/models/hub/transformers.json"

# Later releases of transformers have these, and change nothing in them but to stack the experts.
NEWER = {model_type: {"parts": [["", "qwen2_moe"]]} for model_type in ("beam", "sarvam_mla")}


def conversions_of(models: dict[str, Data]) -> dict[str, Data]:
    """The rules of every key that `models` name. Those that equal an earlier key's are given as that key."""
    lists = [
        parts for entry in models.values() for parts in (entry.get("parts", []), *entry.get("other_parts", {}).values())
    ]
    rules = {key: rules_of(key) for key in sorted({part[1] for parts in lists for part in parts if len(part) == 2})}
    firsts = {key: next(first for first in rules if rules[first] == rules[key]) for key in rules}
    return {key: rules[key] if first == key else first for key, first in firsts.items()}


def text_of(models: dict[str, Data]) -> str:
    """Only a table's own keys follow a single space, which lets C++ find one entry without parsing the rest."""

    def value_of(value: Data) -> str:
        if not isinstance(value, list):
            return json.dumps(value)
        return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "]"

    def table_of(table: dict[str, Data]) -> str:
        return "{\n" + ",\n".join(f" {json.dumps(key)}: {value_of(table[key])}" for key in sorted(table)) + "\n}"

    return (
        f'{{"format": "reshard-hub", "version": 1, "transformers": "{transformers.__version__}",\n'
        f'"models": {table_of(models)},\n"conversions": {table_of(conversions_of(models))}}}\n'
    )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    PATH.write_text(text_of(NEWER | {kind: entry_of(kind, classes) for kind, classes in classes_by_type().items()}))
