"""`attention` and `packed_attention`: their arguments are checked here, and a back end's kernels chosen."""

import functools
from collections.abc import Callable
from numbers import Integral
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.common import mosaic
from pallas_kernels.common.backend import Backend, choose
from pallas_kernels.common.dispatch import Kernel, WithGradient, dispatch
from pallas_kernels.ops.attention import backward, forward, reference
from pallas_kernels.ops.attention.reference import Descales, Mask, Operands, Result, Window

type _WithLse = tuple[jax.Array, jax.Array]

_WIDEST = 256


class _Common(TypedDict, total=False):
    causal: bool
    window: Window | None
    scale: float | None
    segment_ids: ArrayLike | None
    backend: Backend


class _Fused(_Common, total=False):
    kv_heads: int | None
    lengths: ArrayLike | None


class _Apart(_Common, total=False):
    q_lengths: ArrayLike | None
    kv_lengths: ArrayLike | None
    q_scale: ArrayLike | None
    k_scale: ArrayLike | None
    v_scale: ArrayLike | None
    out_dtype: DTypeLike | None


@overload
def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, *, return_lse: Literal[False] = False, **options: Unpack[_Apart]
) -> jax.Array: ...
@overload
def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, *, return_lse: Literal[True], **options: Unpack[_Apart]
) -> _WithLse: ...
def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    q_lengths: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    q_scale: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    backend: Backend = "auto",
) -> jax.Array | _WithLse:
    """softmax(scale * q k^T) v, without ever holding all the scores.

    Query i of row b sits at key position `kv_lengths[b] - q_lengths[b] + i`, so short queries continue a cache. If
    Tq == Tk and there are no `q_lengths`, it sits at position i. Padding may hold anything. A padded query, or one
    that sees no key, gives zeros.

    Args:
      q: [B, Tq, heads, dim].
      k, v: [B, Tk, kv_heads, dim], where kv_heads divides heads.
      causal: a query sees no key after its own position.
      window: (left, right), the furthest keys that a query sees on each side, inclusive. None is unbounded.
      scale: 1 / sqrt(dim) by default.
      q_lengths, kv_lengths: [B], the live part of each right-padded row. With no `q_lengths` every query is live,
        except under a causal mask with Tq == Tk, where the queries are padded as the keys are.
      segment_ids: integers [B, T]; a query sees only keys of its own segment.
      q_scale, k_scale, v_scale: for fp8 operands, the positive number that each stored value is to be multiplied by:
        a scalar, or [B, that operand's heads].
      out_dtype: by default q's dtype, or bfloat16 if that is fp8.
      return_lse: also return the log of each query's sum of exp(score), which is -inf if it sees no key.

    Returns:
      [B, Tq, heads, dim]; with `return_lse`, that and float32 [B, heads, Tq].
    """
    _check_operands(q, k, v)
    window, top_left = _window(window, causal, q.shape[1] + k.shape[1]), False
    kv_live = _lengths("kv_lengths", kv_lengths, k)
    if q_lengths is None and kv_lengths is not None and q.shape[1] == k.shape[1]:
        q_lengths, top_left = (kv_live, False) if window[1] == 0 else (None, window != (None, None))
    mask = Mask(_lengths("q_lengths", q_lengths, q), kv_live, _segments(segment_ids, q, k), window, top_left)
    operands, descales = Operands((q, k, v), q.shape[2], k.shape[2]), _descales(q, k, q_scale, k_scale, v_scale)
    return _attend(operands, mask, descales, scale, out_dtype, return_lse, backend)


@overload
def packed_attention(qkv: jax.Array, *, return_lse: Literal[False] = False, **options: Unpack[_Fused]) -> jax.Array: ...
@overload
def packed_attention(qkv: jax.Array, *, return_lse: Literal[True], **options: Unpack[_Fused]) -> _WithLse: ...
def packed_attention(
    qkv: jax.Array,
    *,
    kv_heads: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    return_lse: bool = False,
    backend: Backend = "auto",
) -> jax.Array | _WithLse:
    """Self-attention straight from a fused qkv projection, which saves copying q, k and v out of it.

    `qkv` is [B, T, heads + 2 * kv_heads, dim]: the query heads, then the keys', then the values'. By default there are
    as many of each. `lengths` is both `q_lengths` and `kv_lengths`, and the rest is as in `attention`.
    """
    total = qkv.shape[2] if qkv.ndim == 4 else 0
    shared = total // 3 if kv_heads is None else kv_heads
    if not 0 < 3 * shared <= total or total % (3 if kv_heads is None else shared):
        form = "3 * heads" if kv_heads is None else f"heads + 2 * {kv_heads} with heads a multiple of {kv_heads}"
        raise ValueError(f"qkv must be [batch, length, {form}, dim], got {qkv.shape}")
    lengths = _lengths("lengths", lengths, qkv)
    mask = Mask(lengths, lengths, _segments(segment_ids, qkv, qkv), _window(window, causal, 2 * qkv.shape[1]))
    return _attend(Operands((qkv,), total - 2 * shared, shared), mask, None, scale, None, return_lse, backend)


def _attend(
    operands: Operands, mask: Mask, descales: Descales | None,
    scale: float | None, out_dtype: DTypeLike | None, return_lse: bool, backend: Backend,
) -> jax.Array | _WithLse:  # fmt: skip
    q = operands.arrays[0]
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    out_dtype = jnp.dtype((jnp.bfloat16 if q.dtype.itemsize == 1 else q.dtype) if out_dtype is None else out_dtype)
    neither = _unsupported(operands, scale, out_dtype)
    scaled = None if descales is None else "the kernel takes no q_scale, k_scale or v_scale"
    choice = choose(
        "attention",
        backend,
        unsupported=neither or forward.unsupported(q.dtype, backend),
        triton_unsupported=neither or mosaic.unsupported_dtype(mosaic.HALF_FLOATS, q.dtype) or scaled,
    )
    kernel: Kernel
    if choice.backend == "triton":
        from pallas_kernels.ops.attention import triton_kernel

        kernel = _with_gradient(triton_kernel.forward, triton_kernel.backward)
    elif descales is None and q.dtype.itemsize == 2:
        kernel = _with_gradient(forward.forward, backward.backward)
    else:  # Only "auto" may leave the gradient to the reference.
        kernel = _rows_under_vmap(forward.forward) if backend == "auto" else _with_gradient(forward.forward, _refuse)
    options = dict(scale=scale, with_lse=bool(return_lse), out_dtype=out_dtype)
    out, lse = dispatch(choice, kernel, reference.attention, operands, mask, descales, **options)
    return (out, lse) if return_lse else out


def _unsupported(operands: Operands, scale: float, out_dtype: DTypeLike) -> str | None:
    """What neither back end's kernels take."""
    if not all(array.size for array in operands.arrays):
        return "the arrays are empty"
    if (dim := operands.arrays[0].shape[-1]) > _WIDEST:
        return f"the kernel takes head dims up to {_WIDEST}, not {dim}"
    if not scale > 0:
        return f"the kernel takes a positive scale, not {scale}"
    return mosaic.unsupported_dtype(mosaic.FLOATS, out_dtype)


def _refuse(*_: Any, **__: Any) -> Operands:
    raise ValueError(
        "attention's backward kernel takes float16 or bfloat16 with no q_scale, k_scale or v_scale;"
        " use backend 'auto' or 'reference' for this gradient"
    )


@functools.cache
def _with_gradient(forward: Callable[..., Result], backward: Callable[..., Operands]) -> WithGradient:
    """`forward` has the reference's signature. `backward` is (operands, mask, result, cotangent, *, scale)."""
    forward, backward = _rows_under_vmap(forward), _rows_under_vmap(backward)

    def with_residuals(operands: Operands, mask: Mask, descales: Any, *, with_lse: bool, **options: Any) -> Any:
        result = forward(operands, mask, descales, with_lse=True, **options)
        return result if with_lse else result._replace(lse=None), (operands, mask, result)

    def pull_back(residuals: Any, cotangent: Result, *, with_lse: bool, out_dtype: DTypeLike, **options: Any) -> Any:
        return backward(*residuals, cotangent, **options), None, None

    return WithGradient(forward, with_residuals, pull_back)


@functools.cache
def _rows_under_vmap(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Every array of a call begins with the batch axis, so `jax.vmap` only has to give the kernel more rows."""

    def call(*arrays: Any, **options: Any) -> Any:
        mappable = jax.custom_batching.custom_vmap(lambda *arrays: kernel(*arrays, **options))

        @mappable.def_vmap
        def _(size: int, mapped: list[Any], *arrays: Any) -> Any:
            def as_rows(array: jax.Array, is_mapped: bool) -> jax.Array:
                return jax.lax.collapse(array if is_mapped else jnp.broadcast_to(array, (size, *array.shape)), 0, 2)

            result = mappable(*jax.tree.map(as_rows, list(arrays), mapped))
            result = jax.tree.map(lambda a: a.reshape(size, -1, *a.shape[1:]), result)
            return result, jax.tree.map(lambda _: True, result)

        return mappable(*arrays)

    return call


def _check_operands(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(
            f"q must be [batch, Tq, heads, dim] and k and v [batch, Tk, kv_heads, dim], got {q.shape}, {k.shape}"
            f" and {v.shape}"
        )
    if not k.shape[2] or q.shape[2] % k.shape[2]:
        raise ValueError(f"the {q.shape[2]} query heads must be a multiple of the {k.shape[2]} key heads")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must share a dtype, got {q.dtype}, {k.dtype} and {v.dtype}")


def _segments(segment_ids: ArrayLike | None, q: jax.Array, k: jax.Array) -> jax.Array | None:
    if segment_ids is None:
        return None
    ids = jnp.asarray(segment_ids, jnp.int32)
    if not ids.shape == q.shape[:2] == k.shape[:2]:
        raise ValueError(f"segment_ids {ids.shape} must be the [batch, length] of q {q.shape} and k {k.shape}")
    return ids


def _descales(q: jax.Array, k: jax.Array, *scales: ArrayLike | None) -> Descales | None:
    if all(scale is None for scale in scales):
        return None

    def for_each_query_head(name: str, scale: ArrayLike | None, operand: jax.Array) -> jax.Array:
        scale, shape = jnp.asarray(1 if scale is None else scale, jnp.float32), (q.shape[0], operand.shape[2])
        if scale.shape not in ((), shape):
            raise ValueError(f"{name}_scale must be a scalar or [batch, heads], {shape}, got {scale.shape}")
        return jnp.repeat(jnp.broadcast_to(scale, shape), q.shape[2] // shape[1], axis=1)

    q_scale, k_scale, v_scale = map(for_each_query_head, "qkv", scales, (q, k, k))
    return Descales(q_scale * k_scale, v_scale)


def _lengths(name: str, lengths: ArrayLike | None, array: jax.Array) -> jax.Array:
    batch, length = array.shape[:2]
    if lengths is None:
        return jnp.full((batch,), length, jnp.int32)
    lengths = jnp.asarray(lengths, jnp.int32)
    if lengths.shape != (batch,):
        raise ValueError(f"{name} must have shape ({batch},), one for each row, got {lengths.shape}")
    return jnp.clip(lengths, 0, length)


def _window(window: Window | None, causal: bool, tokens: int) -> Window:
    """A side that reaches past all the tokens becomes None, so that no position plus a side overflows."""
    sides = (None, None) if window is None else window if isinstance(window, tuple | list) else ()
    if len(sides) != 2 or not all(side is None or (isinstance(side, Integral) and side >= 0) for side in sides):
        raise ValueError(f"window must be (left, right), each None or an integer from 0 up, got {window!r}")
    left, right = (None if side is None or side >= tokens else int(side) for side in sides)
    return left, 0 if causal else right
