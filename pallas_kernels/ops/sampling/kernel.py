"""Exact sampling with no sort: a block a row, and a few passes over that row.

With no filter, a draw is the argmax of the logits plus noise. Top-k searches for its cut by counting. Top-p needs no
cut: draw a token, and keep it if the tokens strictly likelier than it weigh less than p. If they do not, the nucleus is
among them, so draw again from them alone.

A block is one warpgroup. Four warps already keep the exponential units busy, which bound a pass, and Mosaic's
reductions across warps share one scratch buffer, on which several warpgroups would race.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import LOG2_E, WARPGROUP, Ref
from pallas_kernels.ops.sampling import noise
from pallas_kernels.ops.sampling.reference import is_filtered
from pallas_kernels.ops.sampling.table import LARGEST_IN_SHARED, LARGEST_VOCABULARY, LINES, Table, table_shape

# A rejection leaves a uniform fraction of the mass, so even top_p=0 on flat logits needs about ln(vocabulary) = 11.
_MOST_DRAWS = 64
_GUESSES = 10  # of top-k's cut, before it falls back on halving
_MOST_PROBES = 320  # 278 halvings take the widest interval of floats to the narrowest
_NO_TOKEN = -1
_LARGEST_FLOAT = float(jnp.finfo(jnp.float32).max)
# Upper limits on unrolling: lines of the table while it is filled and in a pass, and a thread's logits in a pass.
# More lines gain little, and a cold start waits for them to compile.
_LINES_IN_FLIGHT, _LINES_AT_ONCE, _LOGITS_AT_ONCE = 20, 5, 84


def unsupported(logits: jax.Array) -> str | None:
    if logits.shape[1] > LARGEST_VOCABULARY:
        return f"the kernel takes rows of up to {LARGEST_VOCABULARY} logits, not {logits.shape[1]}"
    return mosaic.unsupported_dtype([jnp.float32], logits.dtype)


def sample(
    logits: jax.Array,
    keys: jax.Array,
    temperature: jax.Array | None,
    top_k: jax.Array | None,
    top_p: jax.Array | None,
    min_p: jax.Array | None,
    *,
    vocab_size: int,
    with_logprobs: bool,
    interpret: bool,
) -> Any:
    """logits [B, V], keys [B], and numbers of size 1 or B -> int32 ids [B], or (those, their log-probabilities)."""
    batch, shape, in_shared = len(logits), table_shape(vocab_size), vocab_size <= LARGEST_IN_SHARED
    if (padding := (WARPGROUP if in_shared else math.prod(shape)) - vocab_size) > 0:
        logits = jnp.pad(logits[:, :vocab_size], ((0, 0), (0, padding)), constant_values=-jnp.inf)
        vocab_size += padding
    lines_at_once = min(_LINES_AT_ONCE, _LOGITS_AT_ONCE * WARPGROUP // shape[1])
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    settings = {name: value.reshape(-1) for name, value in given.items() if value is not None}

    def body(logits_gmem: Ref, keys_gmem: Ref, settings_gmem: dict[str, Ref], *refs: Ref) -> None:
        row, (out_gmem, stats_gmem, *smem) = mosaic.axis_index("row"), refs
        numbers = {name: ref[row if ref.shape[0] > 1 else 0] for name, ref in settings_gmem.items()}
        key = [keys_gmem[row, word] for word in range(keys_gmem.shape[1])]
        table = Table(smem[0] if in_shared else logits_gmem.at[row], vocab_size, lines_at_once)
        row_max = table.fill(logits_gmem.at[row], _LINES_IN_FLIGHT) if in_shared else table.largest()
        at_random = (numbers.get("temperature", 1.0) > 0) & (jnp.abs(row_max) < jnp.inf)
        draw = functools.partial(_draw, table, row_max, noise.seed_from(key), **numbers)
        token = lax.cond(at_random, draw, lambda: jnp.int32(_NO_TOKEN))
        token = lax.cond(token == _NO_TOKEN, lambda: table.first_equal(row_max), lambda: token)
        out_gmem[row] = jnp.where(row_max > -jnp.inf, token, 0)
        if with_logprobs:
            stats_gmem[0, row] = row_max
            stats_gmem[1, row] = table.column_sums(lambda logits: jnp.exp2((logits - row_max) * LOG2_E)).sum()

    ids, stats = mosaic.launch(
        body,
        name="sample",
        interpret=interpret,
        # The table is written once, and the reduction that ends `fill` is a barrier.
        params={"approx_math": True, "unsafe_no_auto_barriers": True},
        out_type=(
            jax.ShapeDtypeStruct((batch,), jnp.int32),
            jax.ShapeDtypeStruct((2, batch), jnp.float32) if with_logprobs else None,
        ),
        scratch_types=[plgpu.SMEM(shape, jnp.float32)] if in_shared else [],
        grid=(batch,),
        grid_names=("row",),
    )(logits if in_shared else logits[:, :vocab_size].reshape(batch, *shape), jax.random.key_data(keys), settings)
    if not with_logprobs:
        return ids
    row_max, row_sum = stats
    return ids, jnp.take_along_axis(logits, ids[:, None], 1)[:, 0] - row_max - jnp.log(row_sum)


def _draw(table: Table, row_max: jax.Array, seed: noise.Seed, **numbers: jax.Array) -> jax.Array:
    """A row with no filter draws just as the persistent decode kernel does, which has no pass to spare."""
    temperature = numbers.get("temperature", jnp.float32(1))
    filters = {name: value for name, value in numbers.items() if name != "temperature"}

    def unfiltered() -> jax.Array:
        return table.first_largest(lambda logits, ids: noise.perturbed(logits - row_max, ids, temperature, seed))

    if not filters:
        return unfiltered()
    return lax.cond(is_filtered(**filters), lambda: _filter_and_draw(table, row_max, seed, **numbers), unfiltered)


def _filter_and_draw(
    table: Table,
    row_max: jax.Array,
    seed: noise.Seed,
    temperature: jax.Array | None = None,
    top_k: jax.Array | None = None,
    top_p: jax.Array | None = None,
    min_p: jax.Array | None = None,
) -> jax.Array:
    """Returns an id, or `_NO_TOKEN` if top-p rejected every draw."""
    scale = LOG2_E if temperature is None else jnp.minimum(LOG2_E / temperature, _LARGEST_FLOAT)
    lightest = jnp.float32(0) if min_p is None else jnp.minimum(min_p, 1)
    floor = jnp.float32(-jnp.inf) if top_k is None else _top_k_floor(table, row_max, top_k)

    def weigh(logits: jax.Array, floor: jax.Array, lightest: jax.Array) -> jax.Array:
        """Probabilities relative to the likeliest token's, and 0 for the tokens that are out."""
        weights = jnp.exp2((logits - row_max) * scale)
        kept = logits > floor
        return jnp.where(kept if min_p is None else kept & (weights >= lightest), weights, 0)

    def column_masses(floor: jax.Array, lightest: jax.Array) -> jax.Array:
        return table.column_sums(lambda logits: weigh(logits, floor, lightest))

    def draw(attempt: jax.Array, masses: jax.Array, floor: jax.Array, lightest: jax.Array) -> tuple[jax.Array, ...]:
        """Picks a column by its mass, then a token in it by its weight. Returns (id, logit)."""
        counter = attempt * (table.width + LINES)
        column = _pick(masses, table.column_numbers(), seed, counter)
        logits, lines = table.column(column)
        line = _pick(weigh(logits, floor, lightest), lines, seed, counter + table.width)
        return table.first_id(line) + column, table.ref[line, column]

    def without_top_p() -> jax.Array:
        return draw(jnp.int32(0), column_masses(floor, lightest), floor, lightest)[0]

    def with_top_p(top_p: jax.Array) -> jax.Array:
        # Min-p comes after top-p, so the nucleus is measured without it, and the first draw may fail it.
        masses = column_masses(floor, jnp.float32(0))
        budget = top_p * masses.sum()

        def try_once(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            _, attempt, masses, floor = state
            token, logit = draw(attempt, masses, floor, jnp.where(attempt == 0, 0, lightest))
            likelier = column_masses(logit, lightest)  # both the test of this draw and the odds of the next
            accepted = (logit == row_max) | ((likelier.sum() < budget) & (weigh(logit, floor, lightest) > 0))
            return jnp.where(accepted, token, _NO_TOKEN), attempt + 1, likelier, logit

        start: Any = (jnp.int32(_NO_TOKEN), jnp.int32(0), masses, floor)
        return lax.while_loop(lambda state: (state[0] == _NO_TOKEN) & (state[1] < _MOST_DRAWS), try_once, start)[0]

    return without_top_p() if top_p is None else lax.cond(top_p >= 1, without_top_p, lambda: with_top_p(top_p))


def _pick(weights: jax.Array, positions: jax.Array, seed: noise.Seed, counter: jax.Array) -> jax.Array:
    """A position, with odds `weights`: the winner of a race, each at its weight's speed over an Exp(1) distance."""
    speeds = weights / noise.exponential(seed, positions + counter)
    return jnp.where(speeds == speeds.max(), positions, 0).max()


def _top_k_floor(table: Table, row_max: jax.Array, top_k: jax.Array) -> jax.Array:
    """A value that the k largest logits and their equals exceed, and no others.

    At least k logits exceed `low`, and fewer exceed `high`. The two close in until exactly k exceed `low`, or no float
    lies between them, which is a tie.
    """
    k = jnp.where((top_k > 0) & (top_k < table.vocab_size), top_k, table.vocab_size).astype(jnp.float32)

    def next_probe(step: Any, low: Any, above_low: Any, high: Any, above_high: Any) -> jax.Array:
        # With no lower end yet, step down: by 6, which usually passes the cut, and then ever faster.
        stride = 6 + (row_max - high) * (row_max - high) / 6 + jnp.abs(high) * 2.0**-20
        # Counts grow about exponentially downwards from the largest logit, so interpolate their logarithms.
        guess = high - (high - low) * jnp.log(k / (above_high + 0.5)) / jnp.log(above_low / (above_high + 0.5))
        between = jnp.where((step < _GUESSES) & (low < guess) & (guess < high), guess, low * 0.5 + high * 0.5)
        return jnp.where(low > -jnp.inf, between, jnp.maximum(high - stride, -_LARGEST_FLOAT))

    def unsettled(state: tuple[jax.Array, ...]) -> jax.Array:
        probe, step, low, above_low, high, _ = state
        return (above_low > k) & (low < probe) & (probe < high) & (step < _MOST_PROBES)

    def narrow(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        probe, step, low, above_low, high, above_high = state
        above = table.column_sums(lambda logits: jnp.where(logits > probe, 1.0, 0.0)).sum()
        raised, lowered = (probe, above, high, above_high), (low, above_low, probe, above)
        ends = [jnp.where(above >= k, *pair) for pair in zip(raised, lowered, strict=True)]
        return next_probe(step + 1, *ends), step + 1, *ends

    start: Any = (jnp.int32(0), jnp.float32(-jnp.inf), jnp.float32(table.vocab_size), row_max, jnp.float32(0))
    return lax.while_loop(unsettled, narrow, (next_probe(*start), *start))[2]
