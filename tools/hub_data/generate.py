"""Writes the data of backends/models/hub anew, from the installed transformers. It takes two minutes.

PYTHONPATH=adapters build/python/bin/python tools/hub_data/generate.py
PYTHONPATH=adapters build/stacks/vllm/bin/python tools/hub_data/generate.py --newer

The first is for the release that the tests pin. The second writes what the newest release adds to that.
"""

import argparse
import json
from pathlib import Path

import transformers
from architectures import classes_by_type, entry_of

from reshard._trainers.torch.hub_corrections import Data, stacks
from reshard._trainers.torch.hub_rules import rules_of

FOLDER = Path(__file__).resolve().parents[2] / "backends/models/hub"
PINNED, NEWER = FOLDER / "transformers.json", FOLDER / "newer.json"

# A newer release may hold a known type otherwise, but its checkpoints keep their types and their ties.
STRUCTURE = ("parts", "other_parts", "base", "classes", "not_built")


def conversions_of(models: dict[str, Data]) -> dict[str, Data]:
    """The rules of every key that `models` name."""
    of_classes = ((entry.get("parts", []), *entry.get("other_parts", {}).values()) for entry in models.values())
    keys = {part[1] for lists in of_classes for parts in lists for part in parts if len(part) == 2}
    return {key: rules_of(key) for key in sorted(keys)}


def pinned_text(models: dict[str, Data]) -> str:
    return text_of(models, conversions_of(models))


def newer_text(models: dict[str, Data]) -> str:
    """Has only what differs from the pinned release."""
    pinned = json.loads(PINNED.read_text())

    def only_stacks(part: list[str]) -> bool:
        return len(part) == 2 and all(map(stacks, pinned["conversions"][part[1]]))

    def updated(old: Data, new: Data) -> Data:
        kept = {key: value for key, value in old.items() if key not in STRUCTURE}
        # If the experts have moved, a save from the pinned release still has them where they were.
        if moved := [part for part in old.get("parts", []) if part not in new.get("parts", []) and only_stacks(part)]:
            kept["parts"] = moved + new.get("parts", [])
        return {key: value for key, value in new.items() if key in STRUCTURE} | kept

    def changed(name: str, table: dict[str, Data]) -> dict[str, Data]:
        return {key: value for key, value in table.items() if value != pinned[name].get(key)}

    known = {kind: updated(old, models[kind]) for kind, old in pinned["models"].items() if kind in models}
    return text_of(changed("models", models | known), changed("conversions", conversions_of(models)))


def text_of(models: dict[str, Data], conversions: dict[str, Data]) -> str:
    """Only a table's own keys follow a single space, which lets C++ find one entry without parsing the rest."""

    def value_of(value: Data) -> str:
        if not isinstance(value, list):
            return json.dumps(value)
        return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "]"

    def table_of(table: dict[str, Data]) -> str:
        return "{\n" + ",\n".join(f" {json.dumps(key)}: {value_of(table[key])}" for key in sorted(table)) + "\n}"

    return (
        f'{{"format": "reshard-hub", "version": 1, "transformers": "{transformers.__version__}",\n'
        f'"models": {table_of(models)},\n"conversions": {table_of(conversions)}}}\n'
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--newer", action="store_true")
    path, text_for = (NEWER, newer_text) if parser.parse_args().newer else (PINNED, pinned_text)
    transformers.logging.set_verbosity_error()
    path.write_text(text_for({kind: entry_of(kind, classes) for kind, classes in classes_by_type().items()}))


if __name__ == "__main__":
    main()
