"""Runs the program with files of families."""

import json
import os

from support import BAD_INPUT, DONE, MODELS, ProgramTest, read_config

HEADER = {"format": "reshard-families", "version": 2}


def ours(like="llama", **fields):
    return HEADER | {"model_type": "ours", "like": like} | fields


def with_entries(*entries, **fields):
    """Llama, with `entries` after its own."""
    return ours(blocks={"model": [{"use": "language_model"}, *entries]} | fields.pop("blocks", {}), **fields)


class FamilyTest(ProgramTest):
    def listing(self, *files):
        paths = [self.scratch / f"family{index}.json" for index in range(len(files))]
        for path, file in zip(paths, files, strict=True):
            path.write_text(file if isinstance(file, str) else json.dumps(file))
        return {"env": os.environ | {"RESHARD_FAMILIES": ":".join(map(str, paths))}}

    def config_of(self, model, **changes):
        path = self.scratch / "config.json"
        path.write_text(json.dumps(read_config(MODELS / model) | {"model_type": "ours"} | changes))
        return path

    def plan(self, *files, model="llama", to="hf", status=DONE, **changes):
        config = self.config_of(model, **changes)
        return self.reshard("plan", config, "--from", "megatron", "--to", to, status=status, **self.listing(*files))

    def refusal(self, *files, **options):
        return self.plan(*files, status=BAD_INPUT, **options).stderr
