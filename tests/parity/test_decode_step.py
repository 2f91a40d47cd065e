import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.common.backend import on_hopper
from pallas_kernels.ops.decode_step import Block, Layer, Stack, Tables, decode_step, exchange, kernel, stack
from pallas_kernels.ops.decode_step.schedule import Schedule
from tests.parity.attention_inputs import paged
from tests.parity.matrices import quantized
from tests.parity.rule import KERNELS, LENGTHS, assert_parity, assert_within_rule, normal, random_cache

VOCAB = 200
ROPE = dict(inverse_frequencies=(1e4 ** (np.arange(32) / -32)).astype(np.float32), rope_scale=1.1)
needs_gpu = pytest.mark.skipif(not on_hopper(), reason="the interpreter runs blocks one after another")


def block_of(heads, kv_heads=None, hidden=None, **options):
    return Block(64 * heads, 64 * (kv_heads or heads), hidden or 256 * heads, **options)


def llama(heads, kv_heads, hidden):
    return block_of(heads, kv_heads, hidden, activation="silu", gated=True, rms_norm=True)


def arguments(lengths, *, layers=2, heads=2, block=None, capacity=96, dtype=np.float16):
    """(stack, tables, token, keys, values, lengths), with NaN in the unused cache and in the padded vocabulary."""
    block, lengths = block or block_of(heads), np.asarray(lengths)
    width, rows = block.width, sum(block.rows.values())
    stack = Stack(
        block,
        normal(0, (layers, rows, width), dtype, width**-0.5),
        normal(1, (layers, rows), np.float32, 0.1),
        normal(2, (2 * layers + 1, 2, width), np.float32, 0.1).at[:, 0].add(1),
        jnp.asarray(0.125 / np.arange(1, layers + 1), jnp.float32),
    )
    table = normal(3, (256, width), dtype, 3 * width**-0.5).at[VOCAB:].set(jnp.nan)
    tables = Tables(table, None if block.rms_norm else normal(4, (capacity, width), dtype, 0.3), table)
    token = jnp.asarray(np.random.default_rng(0).integers(VOCAB, size=len(lengths)))
    cache = random_cache(lengths, layers=layers, heads=block.kv_width // 64, capacity=capacity, dtype=dtype)
    return [stack, tables, token, *cache, jnp.asarray(lengths)]


def check_paged(given, *, missing=(), **options):
    """In shuffled pages of 64. The entries of unused pages, and those at `missing`, point outside the pool."""
    *_, keys, values, lengths = given
    table = np.random.default_rng(0).permutation(len(lengths) * keys.shape[3] // 64).reshape(len(lengths), -1)
    given[3:5] = paged(keys, table), paged(values, table)
    table[np.arange(0, keys.shape[3], 64) > np.asarray(lengths)[:, None]] = -1
    for entry in missing:
        table[entry] = table.size
    return check(given, page_table=table, **options)


def check(arguments, **options):
    steps = {}

    def op(*arguments, backend):
        step = steps[backend] = decode_step(*arguments, vocab_size=VOCAB, **options, backend=backend)
        return step.logits, step.keys, step.values

    assert_parity(op, *arguments, kernel_dtype=arguments[3].dtype)
    step = steps[KERNELS]
    logits = np.asarray(step.logits, np.float64)
    good = np.isfinite(logits).all(1)
    assert not step.timed_out
    np.testing.assert_array_equal(step.token[good], logits[good].argmax(1))
    with np.errstate(invalid="ignore"):
        normaliser = np.logaddexp.reduce(logits, axis=1)
    np.testing.assert_allclose(step.normaliser, normaliser, atol=1e-5)
    np.testing.assert_allclose(step.logprob, logits.max(1) - normaliser, atol=1e-5)
    return step


def test_one_row_of_an_odd_number_of_heads():
    check(arguments([70], heads=5))


@pytest.mark.parametrize("window", [pytest.param(None, marks=pytest.mark.slow), 100])
def test_ragged_rows(window):
    check(arguments([0, *LENGTHS], layers=1, heads=1, capacity=1024), window=window)


def test_a_llamas_block_over_pages_of_which_one_is_missing():
    given = arguments([70, 64, 130], layers=1, block=llama(2, 1, 256), capacity=192)
    step = check_paged(given, missing=[(1, 0), (2, 0)], window=60, **ROPE)
    np.testing.assert_array_equal(np.isnan(step.logits).all(1), [False, True, False])


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_one_row_over_pages_with_another_activation(activation):
    check_paged(arguments([70], layers=1, block=block_of(1, hidden=64, activation=activation), capacity=128))


@pytest.mark.parametrize(
    ("rows", "block"),
    [
        pytest.param(1, block_of(1), marks=pytest.mark.slow),
        pytest.param(2, block_of(1), marks=pytest.mark.slow),
        *(pytest.param(*case, marks=needs_gpu) for case in [(1, block_of(12)), (32, llama(9, 3, 1536))]),
    ],
)
def test_bfloat16_blocks_under_a_float16_head(rows, block):
    lengths = 90 - np.arange(rows)
    given = arguments(lengths, layers=1, block=block, dtype=jnp.bfloat16)
    given[1] = arguments(lengths, layers=1, block=block)[1]
    check(given)
    # With blocks that add nothing, no rounding to bfloat16 lies between the embedding and the logits.
    given[0] = dataclasses.replace(given[0], matrices=0 * given[0].matrices)

    def logits(*given, backend):
        return decode_step(*given, vocab_size=VOCAB, backend=backend).logits

    assert_parity(logits, *given, kernel_dtype=np.float16)


def check_quantised(kind, lengths, block):
    """The truth has the floats that the codes stand for, so it depends on neither the tiles nor their inverse."""
    width, (_, tables, token, *cache, lengths) = block.width, arguments(lengths, layers=1, block=block)
    norm = normal(2, width, np.float32, 0.1) + 1, normal(3, width, np.float32, 0.1)
    shapes = [
        (block.rows["qkv"], width),
        (width, width),
        ((1 + block.gated) * block.hidden, width),
        (width, block.hidden),
    ]
    matrices = [quantized(normal(seed, shape, np.float32, shape[1] ** -0.5), kind) for seed, shape in enumerate(shapes)]
    *matrices, heads = *matrices, quantized(np.nan_to_num(tables.head), "head")

    def step(form, backend, dtype):
        qkv, out, up, down = ((pair[form], normal(4, pair[1].shape[0], np.float32, 0.1)) for pair in matrices)
        layers, head = [Layer(norm, qkv, out, norm, up, down)], heads[form]
        stacked = jax.jit(stack, static_argnums=0)(block, layers, norm, [0.125], None if form else head)
        given = Tables(head, tables.positions, head), token, *(part.astype(dtype) for part in cache), lengths
        result = decode_step(stacked, *given, vocab_size=VOCAB, backend=backend)
        assert not result.timed_out
        return result.logits, result.keys, result.values

    got, plain, truth = step(0, KERNELS, np.float16), step(0, "reference", np.float16), step(1, "reference", np.float32)
    jax.tree.map(functools.partial(assert_within_rule, kernel_dtype=np.float16), got, plain, truth)
    np.testing.assert_allclose(plain[0], truth[0], atol=0.03)


def test_quantised_matrices():
    check_quantised("int4/128", [5, 96, 70], block_of(1))


@needs_gpu
@pytest.mark.parametrize(
    ("kind", "rows", "block"),
    [
        ("int4/64", 1, block_of(25)),
        ("int8", 1, block_of(12)),
        ("int8", 20, block_of(12)),
        ("int8", 64, block_of(12)),
        ("int4/64", 1, llama(8, 2, 1024)),
    ],
)
def test_quantised_matrices_in_several_slots(kind, rows, block):
    check_quantised(kind, 90 - np.arange(rows), block)


@pytest.mark.slow
def test_a_bad_token_or_a_full_cache_spoils_only_its_own_row():
    given = arguments([5, 96, 5])
    given[2] = given[2].at[2].set(VOCAB)
    np.testing.assert_array_equal(np.isnan(check(given).logits).all(1), [False, True, True])


@pytest.mark.slow
@pytest.mark.parametrize("block", [block_of(1), pytest.param(llama(2, 1, 128), marks=needs_gpu)])
def test_nan_with_every_bit_set_and_infinite_weights_end_normally(block):
    stack, tables, *rest = arguments([70], block=block)
    # The very bits that mark an empty mailbox.
    poisoned = [
        jax.tree.map(lambda a: jnp.full(a.shape, -1, f"int{8 * a.itemsize}").view(a.dtype), tree)
        for tree in (stack, tables)
    ]
    for weights in (poisoned, (jax.tree.map(lambda a: a * jnp.inf, stack), tables)):
        step = decode_step(*weights, *rest, vocab_size=VOCAB, backend=KERNELS)
        assert np.isnan(step.logits).all() and not step.timed_out


@pytest.mark.slow
def test_under_vmap_each_problem_has_its_own_results():
    stack, tables, _, *rest = arguments([5], layers=1, heads=1, capacity=8)

    def op(stack, tables, *rest, backend):
        step = jax.vmap(lambda token: decode_step(stack, tables, token, *rest, vocab_size=VOCAB, backend=backend))
        return step(jnp.array([[3], [4]])).logits

    assert_parity(op, stack, tables, *rest, kernel_dtype=np.float16)


@pytest.mark.slow
def test_ties_go_to_the_lowest_id():
    stack, tables, *rest = arguments([70], heads=1)
    head = jnp.tile(tables.head[:7], (37, 1))[:256]
    step = decode_step(stack, tables._replace(head=head), *rest, vocab_size=VOCAB, backend=KERNELS)
    assert step.token[0] == np.argmax(step.logits[0]) < 7


@needs_gpu
@pytest.mark.parametrize(
    ("rows", "heads"), [(1, 12), (8, 12), (32, 12), (64, 12), (1, 16), (57, 16), (3, 20), (1, 25), (9, 25)]
)
def test_every_width_with_all_blocks_at_once(rows, heads):
    check(arguments(np.arange(rows) * 37 % 300 + 600 // rows, heads=heads, capacity=1024))


@needs_gpu
@pytest.mark.parametrize(
    ("rows", "block"),
    [
        *((rows, block_of(12)) for rows in (1, 32)),
        *((rows, llama(9, 3, 1536)) for rows in (1, 40)),
        *((rows, llama(32, 8, 8192)) for rows in (1, 9)),
        (1, llama(14, 2, 4864)),
    ],
)
def test_both_families_over_pages_with_all_blocks_at_once(rows, block):
    given = arguments(
        np.arange(rows) * 37 % 300 + 600 // rows, layers=1 if block.width > 1024 else 2, block=block, capacity=1024
    )
    check_paged(given, **ROPE if block.rms_norm else {})


@needs_gpu
@pytest.mark.parametrize(("rows", "block"), [(1, block_of(12)), (8, block_of(12)), (8, llama(9, 3, 1536))])
def test_the_same_bits_a_thousand_times(rows, block):
    given, rope = arguments(90 - np.arange(rows), block=block), ROPE if block.rms_norm else {}
    step = functools.partial(decode_step, *given, vocab_size=VOCAB, **rope, backend=KERNELS)
    assert len({np.asarray(step().logits).tobytes() for _ in range(1000)}) == 1


@needs_gpu
def test_a_block_that_never_publishes_ends_in_a_timeout(monkeypatch):
    run = Schedule.run
    monkeypatch.setattr(Schedule, "run", lambda self, tasks, only: run(self, {**tasks, "embed": lambda *a: a[2]}, only))
    options = dict(vocab_size=VOCAB, window=None, epsilon=1e-5, interpret=False)
    assert jax.jit(functools.partial(kernel.decode_step, **options))(*arguments([5])).timed_out


def test_empty_mailboxes_are_told_from_every_result_of_arithmetic():
    types = [jax.ShapeDtypeStruct((2, 2, 8, 64), np.float32), jax.ShapeDtypeStruct((2, 3, 1, 192), np.float16)]
    singles, halves = exchange.empty(types, jnp.zeros(1), KERNELS == "interpret")
    assert not exchange.was_written(singles).any() and (np.asarray(halves).view(np.int16) == -1).all()
    assert exchange.was_written(jnp.array([0.0, -1.0, jnp.inf, -jnp.inf, jnp.nan])).all()
