"""Decoding in plain Python, one row and one uncached forward pass at a time."""

import collections

import jax
import numpy as np

_forward = jax.jit(lambda model, tokens: model(tokens))


def next_logprobs(model, ids):
    """(logits, log-probabilities) of the token after `ids`, in float64."""
    tokens = np.zeros((1, model.config.max_position_embeddings), np.int32)
    tokens[0, : len(ids)] = ids
    logits = np.asarray(_forward(model, tokens), np.float64)[0, len(ids) - 1]
    return logits, logits - np.logaddexp.reduce(logits)


def apply_rules(scores, ids, generated, eos, options):
    scores = scores.copy()
    penalty = options.get("repetition_penalty", 1)
    for id, bias in options.get("logit_bias", {}).items():
        scores[id] += bias
    seen = min(options.get("penalty_window", len(ids)), len(ids) if options.get("penalize_prompt", True) else generated)
    for id, count in collections.Counter(ids[len(ids) - seen :]).items():
        scores[id] = scores[id] * penalty if scores[id] < 0 else scores[id] / penalty
        scores[id] -= options.get("presence_penalty", 0) + count * options.get("frequency_penalty", 0)
    size = options.get("no_repeat_ngram_size", 0)
    ngrams = [ids[at : at + size] for at in range(len(ids) - size + 1)] if size else []
    for *start, last in [*ngrams, *options.get("bad_words_ids", [])]:
        if ends_with(ids, start):
            scores[last] = -np.inf
    scores[options.get("suppress_tokens", [])] = -np.inf
    if generated < options.get("min_new_tokens", 0):
        scores[eos] = -np.inf
    return scores


def ends_with(ids, ending):
    return len(ending) <= len(ids) and ids[len(ids) - len(ending) :] == ending


def why_ended(new, limit, eos, options):
    if new[-1] in eos:
        return "eos"
    if any(ends_with(new, stop) for stop in options.get("stop_ids", [])):
        return "stop"
    return "length" if len(new) == limit else None


def greedy(model, prompt, limit, **options):
    """Returns (new ids, their log-probabilities, the finish reason)."""
    eos = list(options.get("eos_token_id", [model.config.eos_token_id]))
    new, logprobs = [], []
    while True:
        logits, normalised = next_logprobs(model, prompt + new)
        scores = apply_rules(logits, prompt + new, len(new), eos, options)
        if scores.max() == -np.inf:
            return new, logprobs, "banned"
        new.append(int(scores.argmax()))
        logprobs.append(normalised[new[-1]])
        if reason := why_ended(new, limit, eos, options):
            return new, logprobs, reason


def beams(model, prompt, limit, *, num_beams, length_penalty=1.0, early_stopping=False, **options):
    """Returns the finished hypotheses' ids, best first."""
    eos = list(options.get("eos_token_id", [model.config.eos_token_id]))
    running, finished = [(0.0, [])], []
    for length in range(1, limit + 1):
        candidates = []
        for score, new in running:
            gains = apply_rules(next_logprobs(model, prompt + new)[1], prompt + new, len(new), eos, options)
            candidates += [(score + gain, [*new, id]) for id, gain in enumerate(gains) if gain > -np.inf]
        candidates = sorted(candidates, reverse=True)[: max(2, 1 + len(eos)) * num_beams]
        for score, new in candidates[:num_beams]:
            if why_ended(new, limit, eos, options):
                finished = sorted([*finished, (score / length**length_penalty, new)], reverse=True)[:num_beams]
        running = [(score, new) for score, new in candidates if not why_ended(new, limit, eos, options)][:num_beams]
        if not running:
            break
        best_length = limit if early_stopping == "never" and length_penalty > 0 else length
        hopeless = len(finished) == num_beams and running[0][0] / best_length**length_penalty <= finished[-1][0]
        if hopeless or (early_stopping is True and len(finished) == num_beams):
            break
    return [new for _, new in finished]
