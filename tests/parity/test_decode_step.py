import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import QuantizedCache, sample
from pallas_kernels.common.backend import on_hopper
from pallas_kernels.ops.decode_step import Block, Layer, Loop, Matrices, decode_step, layers, stack
from pallas_kernels.ops.decode_step.exchange import Exchange
from tests.parity.attention_inputs import paged
from tests.parity.matrices import quantized
from tests.parity.rule import KERNELS, LENGTHS, assert_parity, assert_within_rule, normal, random_cache

VOCAB, SPARE = 200, 70
needs_gpu = pytest.mark.skipif(not on_hopper(), reason="the interpreter runs blocks one after another")


def gpt2(heads, hidden=None, **options):
    return Block(64 * heads, heads, heads, 64, hidden or 256 * heads, **options)


def llama(heads, kv_heads, hidden, *, dim=64, width=None):
    return Block(width or heads * dim, heads, kv_heads, dim, hidden, "silu", gated=True, rms_norm=True)


SMOLLM, QWEN3 = llama(9, 3, 1536), llama(16, 8, 3072, dim=128, width=1024)


def random_layers(block, count, dtype):
    """Heads that are not as wide as the model come with norms on their queries and keys, as Qwen3's do."""
    seeds = iter(range(10, 1000))

    def norm(size=block.width):
        return normal(next(seeds), size, np.float32, 0.1) + 1, normal(next(seeds), size, np.float32, 0.1)

    def affine(name):
        shape = block.shapes[name]
        return normal(next(seeds), shape, dtype, shape[1] ** -0.5), normal(next(seeds), shape[0], np.float32, 0.1)

    def layer():
        qk_norms = None if block.heads * block.dim == block.width else (norm(block.dim)[0], norm(block.dim)[0])
        return Layer(norm(), affine("qkv"), affine("out"), norm(), affine("up"), affine("down"), qk_norms)

    return [layer() for _ in range(count)], norm()


def weights(layers, final_norm, *tables):
    scales = tuple(0.125 / (1 + index) for index in range(len(layers)))
    return Matrices([one.matrices for one in layers], *tables), jax.jit(stack)(layers, final_norm, scales)


def arguments(block, lengths, *, layers=2, capacity=96, dtype=np.float16):
    """(matrices, stack, token, keys, values, lengths), with NaN in the unused cache and in the padded vocabulary."""
    lengths, width = np.asarray(lengths), block.width
    table = normal(3, (256, width), np.float16, 3 * width**-0.5).at[VOCAB:].set(jnp.nan)
    tables = table, None if block.rms_norm else normal(4, (capacity, width), np.float16, 0.3), table
    token = jnp.asarray(np.random.default_rng(0).integers(VOCAB, size=len(lengths)))
    cache = random_cache(lengths, layers=layers, heads=block.kv_heads, capacity=capacity, dim=block.dim, dtype=dtype)
    return [*weights(*random_layers(block, layers, dtype), *tables), token, *cache, jnp.asarray(lengths)]


def step_of(block, **options):
    if block.rms_norm:
        frequencies = (1e4 ** (np.arange(0, block.dim, 2) / -block.dim)).astype(np.float32)
        options |= dict(inverse_frequencies=frequencies, rope_scale=1.1)
    return functools.partial(decode_step, block=block, vocab_size=VOCAB, **options)


def in_pages(given, missing=(), steps=1):
    """Shuffles the cache into pages of 64. The entries of unused pages, and at `missing`, point outside the pool."""
    *_, keys, values, lengths = given
    table = np.random.default_rng(0).permutation(len(lengths) * keys.shape[3] // 64).reshape(len(lengths), -1)
    given[3:5] = paged(keys, table), paged(values, table)
    table[np.arange(0, keys.shape[3], 64) >= np.asarray(lengths)[:, None] + steps] = -1
    for entry in missing:
        table[entry] = table.size
    return table


def check(block, given, **options):
    steps = {}

    def op(*given, backend):
        step = steps[backend] = step_of(block, **options)(*given, backend=backend)
        return step.logits, step.keys, step.values

    assert_parity(op, *given, kernel_dtype=given[3].dtype)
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


def ragged(block, rows):
    layers = 1 if block.width > 1024 else 4  # From the third on, a batch's use the same mailboxes again.
    return arguments(block, np.arange(rows) * 37 % 300 + 600 // rows, layers=layers, capacity=640 if rows == 1 else 384)


def test_one_row_of_an_odd_number_of_heads():
    check(gpt2(3), arguments(gpt2(3), [70]))


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 100])
def test_ragged_rows(window):
    check(gpt2(1), arguments(gpt2(1), [0, *LENGTHS], layers=1, capacity=1024), window=window)


def test_a_llamas_block_over_pages_of_which_one_is_missing():
    given = arguments(block := llama(2, 1, 200), [70, 64, 130], layers=1, capacity=192)
    step = check(block, given, page_table=in_pages(given, missing=[(1, 0), (2, 0)]), window=60)
    np.testing.assert_array_equal(np.isnan(step.logits).all(1), [False, True, False])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "block"),
    [
        (1, gpt2(1, 64, activation="gelu")),
        (1, gpt2(1, 4360, activation="relu")),
        (1, llama(2, 1, 64, dim=128, width=64)),
        (17, gpt2(1, 64)),
    ],
)
def test_other_blocks_over_pages(rows, block):
    given = arguments(block, 70 - 4 * np.arange(rows), layers=1, capacity=128)
    check(block, given, page_table=in_pages(given))


@pytest.mark.parametrize(
    ("rows", "block"),
    [
        pytest.param(1, gpt2(1), marks=pytest.mark.slow),
        pytest.param(2, gpt2(1), marks=pytest.mark.slow),
        *(pytest.param(*case, marks=needs_gpu) for case in [(1, gpt2(12)), (32, SMOLLM)]),
    ],
)
def test_bfloat16_blocks_under_a_float16_head(rows, block):
    given = arguments(block, 90 - np.arange(rows), layers=1, dtype=jnp.bfloat16)
    check(block, given)
    # With blocks that add nothing, no rounding to bfloat16 lies between the embedding and the logits.
    given[0] = given[0]._replace(layers=jax.tree.map(jnp.zeros_like, given[0].layers))
    assert_parity(lambda *a, backend: step_of(block)(*a, backend=backend).logits, *given, kernel_dtype=np.float16)


@pytest.mark.parametrize(
    ("kind", "rows", "block", "dtype"),
    [
        pytest.param("int4/128", 3, gpt2(1, 128), np.float16, marks=pytest.mark.slow),
        pytest.param("int8", 1, llama(1, 1, 80), jnp.bfloat16, marks=pytest.mark.slow),
        *(
            pytest.param(*case, marks=needs_gpu)
            for case in [
                ("int4/64", 1, gpt2(25), np.float16),
                ("int4/32", 9, llama(9, 3, 1568), np.float16),
                ("int4/128", 1, llama(8, 2, 5120), jnp.bfloat16),
                ("int8", 1, gpt2(12), np.float16),
                ("int8", 20, gpt2(12), jnp.bfloat16),
                ("int8", 64, gpt2(12), np.float16),
            ]
        ),
    ],
)
def test_quantised_matrices(kind, rows, block, dtype):
    """The truth has the floats that the codes stand for, so it does not depend on how they are unpacked."""
    matrices, _, token, *cache, lengths = arguments(block, 90 - np.arange(rows), dtype=dtype)
    (layers, norm), heads = random_layers(block, 2, np.float32), quantized(np.nan_to_num(matrices.head), "head")
    both = [{name: quantized(matrix, kind) for name, matrix in one.matrices.items()} for one in layers]

    def step(form, backend, dtype):
        def chosen(layer, forms):
            return layer._replace(**{name: (pair[form], getattr(layer, name)[1]) for name, pair in forms.items()})

        given = weights(list(map(chosen, layers, both)), norm, heads[form], matrices.positions, heads[form])
        result = step_of(block, dtype=dtype)(*given, token, *(a.astype(dtype) for a in cache), lengths, backend=backend)
        assert not result.timed_out
        return result.logits, result.keys, result.values

    got, plain, truth = step(0, KERNELS, dtype), step(0, "reference", dtype), step(1, "reference", np.float32)
    jax.tree.map(functools.partial(assert_within_rule, kernel_dtype=dtype), got, plain, truth)
    np.testing.assert_allclose(plain[0], truth[0], atol=0.03 * jnp.finfo(dtype).eps / 2**-10)


@pytest.mark.parametrize(
    ("bits", "rows", "block", "is_paged", "window"),
    [
        pytest.param(8, 2, gpt2(1, 64), True, 60, marks=pytest.mark.slow),
        pytest.param(4, 1, llama(2, 1, 64), False, None, marks=pytest.mark.slow),
        pytest.param(4, 32, gpt2(12), True, None, marks=needs_gpu),
        pytest.param(8, 1, QWEN3, False, 100, marks=needs_gpu),
    ],
)
def test_a_quantised_cache(bits, rows, block, is_paged, window):
    given, after = arguments(block, 150 - np.arange(rows), layers=1, capacity=192), {}
    step = step_of(block, page_table=in_pages(given) if is_paged else None, window=window)
    given[3:5] = (QuantizedCache.of(floats, bits=bits) for floats in given[3:5])

    def op(*given, backend):
        after[backend] = step(*given, backend=backend)
        return after[backend].logits

    assert_parity(op, *given, kernel_dtype=np.float16)
    # The new token's floats differ in their last bits, which may move an element to the next code.
    for got, expected in zip(after[KERNELS][-2:], after["reference"][-2:], strict=True):
        got, expected = np.asarray(got.dequantize()), np.asarray(expected.dequantize())
        np.testing.assert_array_equal(np.isnan(got), np.isnan(expected))
        steps = np.nan_to_num(np.abs(got - expected) / np.ptp(expected, axis=-1, keepdims=True)) * (2**bits - 1)
        assert steps.max() < 1.5 and (steps > 0.5).sum() <= 0.1 * rows * block.kv_heads * block.dim


@pytest.mark.slow
def test_a_bad_token_or_a_full_cache_spoils_only_its_own_row():
    given = arguments(gpt2(2), [5, 96, 5], layers=3)
    given[2] = given[2].at[2].set(VOCAB)
    np.testing.assert_array_equal(np.isnan(check(gpt2(2), given).logits).all(1), [False, True, True])


@pytest.mark.slow
def test_a_step_with_no_room_in_any_row_gives_nan_and_leaves_the_cache():
    assert np.isnan(check(gpt2(1, 64), arguments(gpt2(1, 64), [96, -1], layers=1)).logits).all()


@pytest.mark.slow
@pytest.mark.parametrize("block", [gpt2(1), pytest.param(llama(2, 1, 128), marks=needs_gpu)])
def test_nan_with_every_bit_set_and_infinite_weights_end_normally(block):
    *given, token, keys, values, lengths = arguments(block, [70])
    # The very bits that mark an empty mailbox.
    poisoned = jax.tree.map(lambda a: jnp.full(a.shape, -1, f"int{8 * a.itemsize}").view(a.dtype), given)
    for bad in (poisoned, jax.tree.map(lambda a: a * jnp.inf, given)):
        step = step_of(block)(*bad, token, keys, values, lengths, backend=KERNELS)
        assert np.isnan(step.logits).all() and not step.timed_out


@pytest.mark.slow
def test_under_vmap_each_problem_has_its_own_results():
    matrices, stacked, _, *rest = arguments(gpt2(1), [5], layers=1, capacity=8)

    def op(matrices, stacked, *rest, backend):
        step = jax.vmap(lambda token: step_of(gpt2(1))(matrices, stacked, token, *rest, backend=backend))
        return step(jnp.array([[3], [4]])).logits

    assert_parity(op, matrices, stacked, *rest, kernel_dtype=np.float16)


@pytest.mark.parametrize(
    ("rows", "block"),
    [pytest.param(2, gpt2(1, 64), marks=pytest.mark.slow), pytest.param(1, gpt2(12), marks=needs_gpu)],
)
def test_a_step_that_chooses_no_token_makes_the_same_logits(rows, block):
    given, step = arguments(block, 70 - np.arange(rows), layers=1), step_of(block, backend=KERNELS)
    full, bare = step(*given), step(*given, chooses=False)
    jax.tree.map(np.testing.assert_array_equal, bare, full._replace(normaliser=None, token=None, logprob=None))
    with pytest.raises(ValueError, match="needs chooses=True"):
        step(*given, loop=looping(rows, 2), chooses=False)


@pytest.mark.slow
def test_ties_go_to_the_lowest_id():
    matrices, *rest = arguments(gpt2(1), [70])
    head = jnp.tile(matrices.head[:7], (37, 1))[:256]
    step = step_of(gpt2(1))(matrices._replace(head=head), *rest, backend=KERNELS)
    assert step.token[0] == np.argmax(step.logits[0]) < 7


def looping(rows, steps, eos=None):
    """Ragged limits, which leave whole groups idle, and a third of the rows greedy."""
    limits = np.maximum(steps - np.arange(rows) * steps // rows - 2 * (np.arange(rows) % 5 == 1), 0)
    eos = jnp.full((rows, 2), -1) if eos is None else eos
    temperature = jnp.resize(jnp.array([0.7, 1.5, 0.0]), rows)
    return Loop(steps, jnp.asarray(limits), eos, temperature, jax.random.split(jax.random.key(0), (rows, steps)), SPARE)


@pytest.mark.parametrize(
    ("rows", "block", "steps", "bits"),
    [
        pytest.param(3, llama(1, 1, 64), 3, 16, marks=pytest.mark.slow),
        *(
            pytest.param(*case, marks=needs_gpu)
            for case in [
                *((rows, gpt2(12), 40, 16) for rows in (1, 8, 32, 128)),
                *((rows, SMOLLM, 12, bits) for rows, bits in ((1, 8), (40, 16))),
                *((rows, gpt2(1, 64), 100, 16) for rows in (1, 20)),
                (9, llama(32, 8, 8192), 5, 16),
            ]
        ),
    ],
)
def test_a_loop_gives_what_single_steps_and_the_sampler_give(rows, block, steps, bits):
    given = arguments(
        block, 62 - np.arange(rows) % 7, layers=5 if on_hopper() and block.width < 1024 else 2, capacity=192
    )
    table = in_pages(given, steps=steps) if rows > 1 else None
    if bits < 16:
        given[3:5] = (QuantizedCache.of(floats, bits=bits) for floats in given[3:5])
    step, loop = step_of(block, page_table=table, backend=KERNELS), looping(rows, steps)
    eos = step(*given, loop=loop, backend=KERNELS if on_hopper() else "reference").token[:, steps // 4 :][:, :1]
    loop = loop._replace(eos=jnp.where(np.arange(rows)[:, None] % 3 == 0, jnp.tile(eos, 2), -1))
    whole, (*weights, token, keys, values, lengths), limits = step(*given, loop=loop), given, np.array(loop.limits)
    assert not whole.timed_out

    for index in range(steps):
        live = index < limits
        if not live.any():
            break
        single = step(*weights, token, keys, values, jnp.where(live, lengths + index, -1))
        token = sample(single.logits[:, :-SPARE], loop.keys[:, index], temperature=loop.temperature, backend=KERNELS)
        logprob = single.logits[np.arange(rows), token] - single.normaliser
        np.testing.assert_array_equal(whole.token[:, index], np.where(live, token, 0))
        np.testing.assert_allclose(whole.logprob[:, index], logprob, atol=2e-5)
        keys, values = single.keys, single.values
        limits = np.where(np.asarray(token == loop.eos[:, 0]), np.minimum(limits, index + 2), limits)
    assert (limits < loop.limits).any() and np.isnan(whole.logprob[:, limits.max() :]).all()
    jax.tree.map(np.testing.assert_array_equal, (whole.logits, whole.keys, whole.values), (single.logits, keys, values))

    if bits == 16:  # The first two steps, after which rounding may have tipped a draw.
        plain = step(*given, loop=loop, backend="reference")
        same = np.asarray(plain.token == whole.token)[:, :2]
        assert same.mean() > 0.9
        np.testing.assert_allclose(whole.logprob[same.all(1), :2], plain.logprob[same.all(1), :2], atol=0.03)


def test_layers_that_differ_in_shape_or_kind_are_refused():
    matrices, *rest = arguments(gpt2(1), [70])
    first, second = matrices.layers
    changes = {"shapes": second["up"][:-8], "one dtype": second["up"].astype(jnp.bfloat16)}
    for message, up in (changes | {"quantised alike": quantized(second["up"], "int8")[0]}).items():
        with pytest.raises(ValueError, match=message):
            step_of(gpt2(1))(matrices._replace(layers=[first, second | {"up": up}]), *rest)


@needs_gpu
@pytest.mark.parametrize(
    ("rows", "heads"),
    [(1, 12), (8, 12), (32, 12), (100, 12), (1, 16), (57, 16), (80, 16), (3, 20), (48, 20), (1, 25), (9, 25)],
)
def test_every_width_with_all_blocks_at_once(rows, heads):
    check(gpt2(heads), ragged(gpt2(heads), rows))


@needs_gpu
@pytest.mark.parametrize(
    ("rows", "block"),
    [
        *((rows, gpt2(12)) for rows in (1, 32)),
        *((rows, SMOLLM) for rows in (1, 40)),
        *((rows, block) for block in (llama(32, 8, 8192), QWEN3) for rows in (1, 9)),
        (1, llama(14, 2, 4864)),
        *((rows, llama(32, 8, 14336, dim=128)) for rows in (1, 8)),
    ],
)
def test_both_families_over_pages_with_all_blocks_at_once(rows, block):
    given = ragged(block, rows)
    check(block, given, page_table=in_pages(given))


@needs_gpu
@pytest.mark.parametrize(("rows", "block"), [(1, gpt2(12)), (32, gpt2(12)), (8, SMOLLM)])
def test_the_same_bits_a_thousand_times(rows, block):
    given, loop = arguments(block, 90 - np.arange(rows), layers=5), looping(rows, 4)
    step = jax.jit(functools.partial(step_of(block), loop=loop, backend=KERNELS))
    assert len({b"".join(np.asarray(part).tobytes() for part in step(*given)[:4]) for _ in range(1000)}) == 1


@needs_gpu
@pytest.mark.parametrize("phase", ["embed", "head"])
def test_a_worker_that_never_does_its_part_ends_in_a_timeout(phase, monkeypatch):
    """With no embedding, a mailbox stays empty. With no arrivals, nobody passes a barrier."""
    if phase == "embed":
        monkeypatch.setattr(layers, "publish_embedding", lambda *_: None)
    else:
        monkeypatch.setattr(Exchange, "arrive", lambda *_: None)
    loop = Loop(3, jnp.array([3]), jnp.zeros((1, 0), jnp.int32))
    step = step_of(gpt2(2), epsilon=1e-4 if phase == "embed" else 2e-4)  # so that no other test shares its trace
    assert step(*arguments(gpt2(2), [5]), loop=loop, backend=KERNELS).timed_out
