"""python -m tests.training.host COORDINATOR INDEX FOLDER: one of two processes, with two devices."""

import functools
import gc
import json
import pathlib
import sys

import jax
from jax._src.lib import _jax

import gpt2_jax
from gpt2_jax.cli import finetune
from tests.training.conftest import DOCUMENTS, OPTIONS, small_lm

PROMPTS = ["the", "the cat sat on", "a", "the dog", "the"]


def work(lm, mesh, out):
    """Returns the trained model, and numbers that must not depend on the devices. Dropout's draws would."""
    records, options = [], OPTIONS | dict(steps=4, dropout=0, accumulate=2, learning_rate=3e-3, progress=False)
    options |= dict(keep="best", validate_every=2)  # A checkpoint then holds arrays of the host too.
    tuned = gpt2_jax.finetune(lm, DOCUMENTS, **options, mesh=mesh, out=out, on_metrics=records.append)
    completions = tuned.generate(PROMPTS, max_new_tokens=6, temperature=[1, 0, 2, 1, 1], seed=0, mesh=mesh)
    return tuned, {
        "losses": [record.get("loss") or record["validation_loss"] for record in records],
        "norms": [record["grad_norm"] for record in records if "loss" in record],
        "completions": [[completion.tokens, completion.logprobs] for completion in completions],
        "scores": [score.logprobs for score in tuned.score(PROMPTS, mesh=mesh)],
    }


if __name__ == "__main__":
    address, index, folder = sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3])
    gc.disable()  # It would spend seconds on JAX's modules.
    jax.config.update("jax_num_cpu_devices", 2)
    # By default, the collectives listen on the address of the machine's name.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    mesh = finetune.connect({"coordinator": address, "num_processes": 2, "process_id": index})
    assert (mesh.size, jax.process_count()) == (4, 2)
    (folder / f"{index}.json").write_text(json.dumps(work(small_lm(), mesh, folder / "run[1]")[1]))
