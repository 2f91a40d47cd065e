import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from pallas_kernels import gelu, residual_add, softmax
from tests import hopper


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [
        (1024, 768, jnp.float16),
        (1024, 1024, jnp.bfloat16),
        (1, 1280, jnp.float16),
        (6, 1600, jnp.float32),
        (1024, 6400, jnp.float16),
        (3, 1, jnp.float16),
        (4, 50257, jnp.float32),
    ],
)
def test_each_op_is_a_kernel(build, rows, width, dtype):
    def ops(x, stream):
        return gelu(x, backend="pallas"), residual_add(x, stream, backend="pallas"), softmax(x, backend="pallas")

    text = build(ops, Shape((rows, width), dtype), Shape((rows, width), jnp.float32))
    assert text.count("custom_call @mosaic_gpu") == 3


def test_a_mesh_axis_is_not_taken_for_a_kernels_axis_of_the_same_name():
    """The kernel would ask NVSHMEM for its device's number, in place of its block's."""
    mesh = jax.make_mesh((1,), ("block",), (jax.sharding.AxisType.Auto,))
    spec = jax.P("block")
    op = jax.shard_map(lambda x: gelu(x, backend="pallas"), mesh=mesh, in_specs=spec, out_specs=spec)
    assert "nvshmem" not in hopper.lowered_text(op, Shape((64, 768), jnp.float16))
