"""Every op under each of JAX's transformations: the table in docs/backends.md."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as ops
from pallas_kernels.common.backend import triton_obstacle
from pallas_kernels.ops.decode_step import Block, Layer, Matrices, stack
from tests import hopper
from tests.parity.rule import BACKENDS, normal

ROWS, WIDTH = 4, 64
X, VECTOR, MATRIX, HEADS = (ROWS, WIDTH), (WIDTH,), (WIDTH, WIDTH), (ROWS, 8, 3, 64)
WIDE = (2 * WIDTH, WIDTH)


def ids(x):
    """A token for each row of x, however the rows are sharded."""
    return (x[:, 0] > 0).astype(jnp.int32)


def decode_attention(qkv, cache, **options):
    return ops.decode_attention(qkv, cache[None], cache[None], ids(qkv[:, 0]) + 3, **options)[0]


def paged_attention(q, pool, **options):
    table = ids(q[:, 0, 0])[:, None]
    return ops.paged_attention(q, pool, pool, table, 0 * table[:, 0], **options)


def write_pages(qkv, pool, **options):
    pages = ids(qkv[:, 0, 0])
    return ops.write_pages(qkv, pool[None], pool[None], jnp.arange(len(pages)), pages + 9, **options)[0]


def decode_step(cache, matrices, **options):
    qkv, out, up, down = ((part.reshape(-1, WIDTH), None) for part in jnp.split(matrices[0], [3, 4, 5]))
    norm, table = (jnp.ones(WIDTH), jnp.ones(WIDTH)), matrices[0, :2].reshape(WIDE)
    layer, tokens = Layer(norm, qkv, out, norm, up, down), ids(cache[:, 0, 0])
    given = (
        Matrices([layer.matrices], table, table, table),
        stack([layer], norm, [1.0]),
        tokens,
        cache[None],
        cache[None],
    )
    return ops.decode_step(*given, tokens, block=Block(WIDTH, 1, 1, 64, WIDTH), vocab_size=WIDTH, **options).logprob


def sample(x, **options):
    return x * ops.sample(x.astype(jnp.float32), jax.vmap(jax.random.key)(ids(x)), top_k=1, **options)[:, None]


# The op, the shapes of its arguments that have the batch first, and those of its parameters.
OPS = {
    "attention": (functools.partial(ops.attention, causal=True), [HEADS] * 3, []),
    "packed_attention": (functools.partial(ops.packed_attention, causal=True), [HEADS], []),
    "decode_attention": (decode_attention, [(ROWS, 3, 64), (ROWS, 1, 8, 64)], []),
    "paged_attention": (paged_attention, [(ROWS, 64, 1, 64)], [(1, 2, 1, 64, 64)]),
    "write_pages": (write_pages, [(ROWS, 16, 3, 64), (ROWS, 1, 16, 64)], []),
    "decode_step": (decode_step, [(ROWS, 1, 64, 64)], [(1, 6, *MATRIX)]),
    "layer_norm": (lambda x, r, *p, **o: ops.layer_norm(x, *p, residual=r, **o)[0], [X, X], [VECTOR, VECTOR]),
    "rms_norm": (ops.rms_norm, [X], [VECTOR]),
    "linear": (lambda x, r, *p, **o: ops.linear(x, *p, residual=r, **o), [X, X], [MATRIX, VECTOR]),
    "gated linear": (functools.partial(ops.linear, gate="silu"), [X], [WIDE, WIDE[:1]]),
    "int8 linear": (lambda x, **o: ops.linear(x, ops.Int8Matrix.round(jnp.tri(WIDTH)), **o), [X], []),
    "mlp": (lambda x, up, down, bias, **o: ops.mlp(x, (up, bias), (down, None), **o), [X], [MATRIX, MATRIX, VECTOR]),
    "rope": (lambda x, **o: ops.rope(x, x[..., 0, 0] > 0, np.linspace(0, 1, 32), heads=2, **o), [HEADS], []),
    "embed": (lambda x, *tables, **o: ops.embed(ids(x), ids(x), *tables, **o), [X], [MATRIX, MATRIX]),
    "gelu": (ops.gelu, [X], []),
    "residual_add": (ops.residual_add, [X, X], []),
    "softmax": (ops.softmax, [X], []),
    "sample": (sample, [X], []),
    "token_logprobs": (lambda x, head, **o: ops.token_logprobs(x, head, ids(x), **o)[0], [X], [MATRIX]),
    "greedy_token": (lambda x, head, **o: ops.greedy_token(x, head, **o)[1], [X], [MATRIX]),
    "cross_entropy": (lambda x, head, **o: ops.cross_entropy(x, head, ids(x), **o), [X], [MATRIX]),
}
WITH_TRITON = ["attention", "packed_attention", "decode_attention", "layer_norm", "rms_norm"]
FOR_PREFILL = ["paged_attention", "write_pages"]
QUICK = ["linear", "mlp", "cross_entropy"]  # whose references have derivatives of their own


def gradient(op, argnums=None):
    def loss(*arrays):
        return jnp.sin(op(*arrays).astype(jnp.float32)).sum()

    return lambda *arrays: jax.grad(loss, argnums or tuple(range(len(arrays))))(*arrays)


def grad(op, batched, *arrays):
    """Each transformation gives pairs of results that must agree."""
    every, count = gradient(op)(*arrays), len(arrays)
    subsets = (some for size in range(1, count) for some in itertools.combinations(range(count), size))
    return [(gradient(op, some)(*arrays), tuple(every[index] for index in some)) for some in subsets]


def vmap(op, batched, first, *rest):
    return jax.vmap(lambda a: op(a, *rest))(jnp.stack([first, -first])), jnp.stack(
        [op(a, *rest) for a in (first, -first)]
    )


def remat(op, batched, *arrays):
    return gradient(jax.checkpoint(op))(*arrays), gradient(op)(*arrays)


def jvp(op, batched, *arrays):
    result, tangent = jax.jvp(op, arrays, arrays)
    return (jnp.cos(result) * tangent).sum(), sum(map(jnp.vdot, gradient(op)(*arrays), arrays))


def mesh_and_specs(axis_type, batched, arrays):
    count = min(2, jax.device_count())
    mesh = jax.make_mesh((count,), ("rows",), (axis_type,), devices=jax.devices()[:count])
    return mesh, tuple(jax.P("rows") if index < batched else jax.P() for index in range(len(arrays)))


def shard_map(op, batched, *arrays):
    def on_each(*arrays):
        result = op(*arrays)
        return result if result.ndim else jax.lax.psum(result, "rows")

    mesh, specs = mesh_and_specs(jax.sharding.AxisType.Auto, batched, arrays)
    out_specs = jax.P("rows") if jax.eval_shape(op, *arrays).ndim else jax.P()
    return gradient(jax.shard_map(on_each, mesh=mesh, in_specs=specs, out_specs=out_specs))(*arrays), gradient(op)(
        *arrays
    )


def explicit_mesh(op, batched, *arrays):
    mesh, specs = mesh_and_specs(jax.sharding.AxisType.Explicit, batched, arrays)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        sharded = gradient(op)(*jax.reshard(arrays, specs))
    return sharded, gradient(op)(*arrays)


def works(name, transformation, backend):
    writes_a_cache = name in ("decode_attention", "decode_step")
    if transformation is explicit_mesh:
        gathers = name in ("embed", "token_logprobs", "greedy_token", "cross_entropy")
        return gathers or (backend != "pallas" and not writes_a_cache)
    if transformation is shard_map:
        return not (writes_a_cache and backend == "pallas")
    return transformation is not jvp or backend == "reference" or name == "sample"


TRANSFORMATIONS = [grad, vmap, remat, jvp, shard_map, explicit_mesh]


def check(name, backend, dtype, run):
    """Runs or lowers, as one program, all that the manual promises for an op. The rest must raise."""
    op, batched, parameters = OPS[name]
    arrays = [normal(seed, shape, dtype, 0.3) for seed, shape in enumerate(batched + parameters)]
    bound = functools.partial(op, backend=backend)
    transformations = [vmap] if name in FOR_PREFILL else TRANSFORMATIONS  # the others take a gradient
    programs = {each: functools.partial(each, bound, len(batched)) for each in transformations}
    for each in [each for each in programs if not works(name, each, backend)]:
        with pytest.raises(Exception, match=r"forward-mode|Reverse-mode|shard|varying|Manual"):
            hopper.lowered_text(programs.pop(each), *arrays)
    return run(lambda *arrays, only=programs: {each.__name__: programs[each](*arrays) for each in only}, *arrays)


def assert_pairs_agree(name, backend, dtype, tolerance):
    for transformation, pairs in check(name, backend, dtype, lambda f, *arrays: jax.jit(f)(*arrays)).items():
        for got, expected in pairs if isinstance(pairs, list) else [pairs]:
            for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
                assert np.isfinite(b).all()
                np.testing.assert_allclose(a, b, atol=tolerance * max(1, np.abs(b).max()), err_msg=transformation)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in OPS]
)
def test_the_references(name):
    assert_pairs_agree(name, "reference", np.float32, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "pallas") for name in OPS), *((name, "triton") for name in WITH_TRITON)]
)
def test_the_kernels(name, backend):
    """With no GPU they are only traced, and lowered under vmap: the interpreter cannot run all of this."""

    def trace(programs, *arrays):
        jax.eval_shape(programs, *arrays)
        return hopper.lowered_text(functools.partial(programs, only=[vmap]), *arrays)

    if backend in BACKENDS:
        assert_pairs_agree(name, backend, np.float16, 4e-3)
    elif backend == "pallas":
        assert "custom_call @mosaic_gpu" in check(name, backend, np.float16, trace)
    else:
        pytest.skip(triton_obstacle())
