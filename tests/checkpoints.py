"""Editable copies of the tiny golden checkpoints."""

import json
import shutil

from tests.conftest import GOLDEN

SINGLE = GOLDEN / "checkpoints" / "layer-scaled"
SHARDED = GOLDEN / "checkpoints" / "added-token-sharded"
# Saved by transformers 4.44's FlaxGPT2LMHeadModel and slow tokenizer: bfloat16, shards, its own head, added tokens.
FLAX = GOLDEN / "checkpoints" / "flax"


def copy_of(checkpoint, folder):
    return shutil.copytree(checkpoint, folder / "checkpoint", copy_function=shutil.copyfile)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def update_json(path, **fields):
    path.write_text(json.dumps((read_json(path) if path.exists() else {}) | fields))
