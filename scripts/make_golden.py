"""Recomputes the expected values in tests/golden/gpt2.json from its inputs, with transformers in float32.

    scripts/run pip install -e '.[peers]'
    scripts/run python scripts/make_golden.py [--output FILE] [--trace FILE]

It lists each value that differs from the file's, and fails if there is one. To add a case, add its inputs to the
file, and write the result over it with --output. Nothing here uses gpt2_jax, which the values are there to check.
"""

import argparse
import json
import math
import platform
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

GOLDEN = Path(__file__).parent.parent / "tests" / "golden" / "gpt2.json"
MODEL = "openai-community/gpt2"
TINY = GOLDEN.parent / "checkpoints" / "layer-scaled"
TOP_LOGITS = 20
# Logits are near -100, and the order of a float32 sum depends on the CPU and its threads.
TOLERANCES = {"probs": 1e-6, "default": 3e-4}

type Case = dict[str, Any]


def rounded(values: Any, digits: int = 6) -> list[float]:
    return [round(value, digits) for value in values.tolist()]


def logits_case(model: Any, case: Case) -> Case:
    ids = torch.tensor(case["ids"])
    logits = model(ids[None]).logits[0]
    top = logits[-1].topk(TOP_LOGITS)
    logits = logits.double()
    return case | {
        "last_top_ids": top.indices.tolist(),
        "last_top_logits": rounded(top.values),
        "last_logsumexp": round(logits[-1].logsumexp(0).item(), 6),
        "token_logprobs": rounded(logits[:-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]),
    }


def generate_case(model: Any, tokenizer: Any, case: Case) -> Case:
    prompt_ids = tokenizer.encode(case["prompt"]) or [tokenizer.bos_token_id]
    prompt = torch.tensor([prompt_ids])
    out = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        tokenizer=tokenizer,
        pad_token_id=tokenizer.eos_token_id,
        output_scores=True,
        return_dict_in_generate=True,
        **case["options"],
    )
    new_ids = out.sequences[0, len(prompt_ids) :].tolist()
    text = tokenizer.decode(new_ids, clean_up_tokenization_spaces=False)
    case = case | {"prompt_ids": prompt_ids, "new_ids": new_ids, "text": text}
    if "num_beams" not in case["options"]:
        # The least by which a greedy step won. A narrow win would make the case depend on rounding.
        first, second = torch.cat(out.scores).topk(2).values.T
        case["min_margin"] = round((first - second).min().item(), 6)
    return case


def warpers_case(case: Case) -> Case:
    warpers = [transformers.TemperatureLogitsWarper(case["temperature"])]
    if case["top_k"]:
        warpers.append(transformers.TopKLogitsWarper(case["top_k"]))
    if case["top_p"] < 1:
        warpers.append(transformers.TopPLogitsWarper(case["top_p"]))
    if case["min_p"]:
        warpers.append(transformers.MinPLogitsWarper(case["min_p"]))
    scores = transformers.LogitsProcessorList(warpers)(None, torch.tensor([case["logits"]]))
    return case | {"probs": [float(f"{p:.8g}") for p in scores[0].softmax(0).tolist()]}


def config_case(case: Case) -> Case:
    """The logits of a tiny checkpoint, with some fields of its config.json changed."""
    model = transformers.AutoModelForCausalLM.from_pretrained(TINY, attn_implementation="eager", **case["fields"])
    return logits_case(model, case)


def write_trace(model: Any, tokenizer: Any, path: Path) -> None:
    ids = tokenizer("The river was wide and slow.", return_tensors="pt").input_ids
    out = model(ids, output_hidden_states=True, output_attentions=True)
    np.savez_compressed(path, ids=ids, hidden=torch.stack(out.hidden_states), attentions=torch.stack(out.attentions))


def recompute(golden: Case, trace: Path | None) -> Case:
    revision = golden["made_with"]["revisions"][MODEL]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, revision=revision)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, revision=revision, dtype=torch.float32, attn_implementation="eager"
    )
    versions = {package: version(package) for package in ("transformers", "torch", "tokenizers")}
    with torch.no_grad():
        if trace:
            write_trace(model, tokenizer, trace)
        return {
            "made_with": golden["made_with"] | versions | {"python": platform.python_version()},
            "tokenize": [case | {"ids": tokenizer.encode(case["text"])} for case in golden["tokenize"]],
            "logits": [logits_case(model, case) for case in golden["logits"]],
            "generate": [generate_case(model, tokenizer, case) for case in golden["generate"]],
            "warpers": [warpers_case(case) for case in golden["warpers"]],
            "configs": [config_case(case) for case in golden["configs"]],
        }


def differences(old: Any, new: Any, where: str, tolerance: float) -> Iterator[str]:
    if isinstance(new, dict):
        for key in new:
            yield from differences(old.get(key), new[key], f"{where}.{key}", TOLERANCES.get(key, tolerance))
    elif isinstance(new, list) and isinstance(old, list) and len(old) == len(new):
        for index, (was, now) in enumerate(zip(old, new, strict=True)):
            yield from differences(was, now, f"{where}[{index}]", tolerance)
    elif old != new and not (type(old) is type(new) is float and math.isclose(old, new, abs_tol=tolerance)):
        yield f"{where}: {old!r} is now {new!r}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, help="where to write the recomputed file")
    parser.add_argument("--trace", type=Path, help="where to write gpt2-trace.npz")
    arguments = parser.parse_args()
    old = json.loads(GOLDEN.read_bytes())
    new = recompute(old, arguments.trace)
    if arguments.output:
        arguments.output.write_text(json.dumps(new, separators=(",", ":")) + "\n")
    sections = [section for section in new if section != "made_with"]
    found = [line for name in sections for line in differences(old[name], new[name], name, TOLERANCES["default"])]
    print(*found, f"{len(found)} values differ in {sum(len(new[name]) for name in sections)} cases", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
