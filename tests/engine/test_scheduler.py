"""The scheduler against a toy device, whose next token depends on everything that it reads through a row's pages."""

import collections
import random
import types
import zlib

import pytest

from gpt2_jax.engine.scheduler import Scheduler
from gpt2_jax.engine.sequence import Sequence, id_array

PAGE, EOS = 4, 0
SETTINGS = types.SimpleNamespace(eos=(EOS,), stop_strings=(), stop_ids=[[1, 2]], longest_stop=2, spell=lambda id: b"")


def state_after(states, token):
    """Stands for a token's keys and values, which depend on all those before it."""
    return zlib.crc32(repr((states, token)).encode())


def alone(prompt, limit):
    ids, states = list(prompt), []
    while True:
        for token in ids[len(states) :]:
            states.append(state_after(states, token))
        ids.append(states[-1] % 13)
        new = ids[len(prompt) :]
        if new[-1] == EOS or new[-2:] == [1, 2] or len(new) == limit:
            return ids


class Device:
    """Runs a plan when it is launched, as the real one may. The host reads the result later."""

    def __init__(self):
        self.states, self.tokens = {}, {}

    def read(self, sequence, position, token):
        slots = [(sequence.pages[at // PAGE], at % PAGE) for at in range(position + 1)]
        self.states[slots[-1]] = state_after([self.states[slot] for slot in slots[:-1]], token)
        return self.states[slots[-1]] % 13

    def run(self, plan):
        for sequence, start in plan.prefill:
            for position in range(start, min(start + PAGE, len(sequence.ids) - 1)):
                self.read(sequence, position, sequence.ids[position])
        return [self.decode(*row) for row in plan.decode]

    def decode(self, sequence, steps):
        position, new = len(sequence.ids) + sequence.queued - 1, []
        token = self.tokens[sequence.pages[position // PAGE], position % PAGE] if sequence.queued else sequence.ids[-1]
        while token is not None and len(new) < steps:
            new.append(token := self.read(sequence, position + len(new), token))
            token = None if token == EOS else token
        self.tokens[sequence.pages[(position + steps) // PAGE], (position + steps) % PAGE] = token
        return new


@pytest.mark.parametrize("seed", range(60))
def test_each_sequence_gets_what_it_gets_alone(seed):
    rng, device, launches = random.Random(seed), Device(), collections.deque()
    scheduler = Scheduler(PAGE, max_batch_size=rng.randint(1, 6))
    scheduler.pages.grow(rng.choice([10, 12, 100]))  # The longest sequence needs 10.
    stems = [[rng.randrange(1, 13) for _ in range(20)] for _ in range(2)]
    prompts = [[*rng.choice(stems)[: rng.randint(0, 20)], rng.randrange(13)] for _ in range(30)]
    sequences = [Sequence(id_array(prompt), rng.randint(1, 19), SETTINGS) for prompt in prompts]
    coming, cancelled = sequences[::-1], set()

    for _ in range(3000):  # None may starve.
        if coming and rng.random() < 0.3:
            scheduler.add(coming.pop())
        if rng.random() < 0.03 and (unfinished := [*scheduler.running, *scheduler.waiting]):
            cancelled.add(sequence := rng.choice(unfinished))
            scheduler.finish(sequence, "cancelled")
        if rng.random() < 0.01:
            device, launches = Device(), collections.deque()
            scheduler.restart()
        if len(launches) < 2 and any(plan := scheduler.schedule(rng.randint(1, 6), rng.randint(1, 4))):
            assert len(plan.decode) <= scheduler.max_batch_size
            launches.append((plan, device.run(plan)))
            scheduler.launched(plan)
        elif launches:
            plan, results = launches.popleft()
            for (sequence, steps), new in zip(plan.decode, results, strict=True):
                sequence.queued -= steps
                if not sequence.is_done and (outcome := sequence.extend(new, [0.0] * len(new), [])):
                    scheduler.finish(sequence, outcome)
        elif not coming:
            break

    assert all(sequence.is_done for sequence in sequences)
    assert scheduler.pages.free == scheduler.pages.count
    for prompt, sequence in zip(prompts, sequences, strict=True):
        expected = alone(prompt, sequence.limit)
        assert sequence.ids.tolist() == (expected[: len(sequence.ids)] if sequence in cancelled else expected)


def test_a_prefix_is_read_once_and_the_least_recently_used_goes_first():
    scheduler = Scheduler(PAGE, max_batch_size=8)
    scheduler.pages.grow(6)

    def pages_read(*prompts):
        sequences = [Sequence(id_array(prompt), 1, SETTINGS) for prompt in prompts]
        for sequence in sequences:
            scheduler.add(sequence)
        plan = scheduler.schedule(1, 100)
        for sequence in sequences:
            scheduler.finish(sequence, "length")
        return len(plan.prefill)

    a, b, c = ([token] * (2 * PAGE + 1) for token in (1, 2, 3))
    assert [pages_read(a, a, a), pages_read(b), pages_read(a), pages_read(c)] == [2, 2, 0, 2]
    assert [pages_read(a), pages_read(b)] == [0, 1]


def test_a_new_batch_reads_all_its_prompts_first_but_a_running_one_waits_for_none():
    scheduler = Scheduler(PAGE, 8)
    scheduler.pages.grow(100)

    def launches(first_ids):
        """(pages of prefill, rows of decode) in each of three launches, after three prompts of two pages arrive."""
        for id in first_ids:
            scheduler.add(Sequence(id_array([id] * (2 * PAGE + 1)), 50, SETTINGS))
        for _ in range(3):
            scheduler.launched(plan := scheduler.schedule(1, 4))
            yield len(plan.prefill), len(plan.decode)

    assert list(launches([1, 2, 3])) == [(4, 0), (2, 3), (0, 3)]
    assert list(launches([4, 5, 6])) == [(4, 5), (2, 6), (0, 6)]
