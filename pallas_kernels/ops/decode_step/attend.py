"""The attention phase: one head of one row attends to a split of its cache."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref, div, filled, rem
from pallas_kernels.common.ptx import array_of, shuffled, thread_index
from pallas_kernels.ops.decode_attention import codes
from pallas_kernels.ops.decode_attention.cores import MERGED, ReductionScratch, Shared, Token
from pallas_kernels.ops.decode_step.exchange import Exchange
from pallas_kernels.ops.decode_step.mailboxes import Mailboxes
from pallas_kernels.ops.decode_step.ring import Log, Ring
from pallas_kernels.ops.decode_step.schedule import Inputs, Keys, Schedule
from pallas_kernels.ops.decode_step.softmax import VECTOR, Softmax


class Scratch(NamedTuple):
    reduction: Any
    token: Ref | None  # [3, dim]: the new query, key and value, which a quantised cache reads in a layout of its own

    @classmethod
    def of(cls, schedule: Schedule) -> "Scratch":
        dim = schedule.block.dim
        if schedule.cache_bits == 16:
            return cls(Softmax.scratch(dim), None)
        return cls(ReductionScratch.scratch(dim, codes.GROUPS), plgpu.SMEM((3, dim), jnp.float32))


@dataclasses.dataclass(frozen=True)
class Attention:
    schedule: Schedule
    inputs: Inputs
    boxes: Mailboxes
    mail: Exchange
    caches: list[Ref]
    ring: Ring | Log
    scratch: Scratch

    def attend(self, layer: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
        """The last split also takes the new token, and for the first of the heads that share it, stores that."""
        block, keys = self.schedule.block, self.schedule.keys(self.inputs, task)
        scale = self.inputs.stack.numbers[self.inputs.stack.start("attention_scales", layer)] * mosaic.LOG2_E
        is_last = keys.split == self.schedule.tuning.splits - 1
        method, layout = (self._over_floats, VECTOR) if self.scratch.token is None else (self._over_codes, MERGED)
        (out, lse), store = method(self._receive_token(layer, keys), scale, is_last, keys, slots)

        boxes, place = self.boxes.of(layer), (keys.split, keys.row, pl.ds(keys.head * block.dim, block.dim))
        self.mail.publish(boxes.attended.at[place], out, layout)
        if boxes.lse is not None:
            self.mail.publish(boxes.lse.at[place], filled((block.dim,), 0, layout) + lse, layout)

        @pl.when(keys.is_live & is_last & (rem(keys.head, block.heads // block.kv_heads) == 0))
        def _() -> None:
            free = self.schedule.place(self.inputs, layer, keys, keys.end)
            store([cache.at[free] for cache in self.caches])

        return slots + keys.slots

    def _receive_token(self, layer: Any, keys: Keys) -> list[jax.Array]:
        """The new token's query, key and value [dim], normalised and rotated as the model says."""
        block, stack, rotation = self.schedule.block, self.inputs.stack, self.inputs.rotation
        starts = [stack.start("qk_norms", 2 * layer + i) for i in range(2) if stack.size("qk_norms")]
        scales = [mosaic.load(stack.numbers.at[pl.ds(start, block.dim)], VECTOR) for start in starts]
        place = self.schedule.step, keys.row
        angles = [] if rotation is None else [mosaic.load(rotation.at[*place, i], VECTOR) for i in range(2)]
        heads = keys.head, block.heads + keys.kv_head, block.heads + block.kv_heads + keys.kv_head
        boxes = [self.boxes.of(layer).qkv.at[0, keys.row, pl.ds(head * block.dim, block.dim)] for head in heads]
        new = self.mail.receive(boxes, VECTOR)
        for index, x in enumerate(new[:2]):
            if scales:
                wide = x.astype(jnp.float32)
                root = lax.rsqrt((wide * wide).sum() * (1 / block.dim) + self.schedule.epsilon)
                x = (wide * root * scales[index]).astype(x.dtype)
            if angles:
                swapped = _swap_halves(x, self.schedule.interpret).astype(jnp.float32)
                x = (x.astype(jnp.float32) * angles[0] + swapped * angles[1]).astype(x.dtype)
            new[index] = x
        return new

    def _over_floats(self, new: list[jax.Array], scale: Any, is_last: Any, keys: Keys, slots: jax.Array) -> Any:
        """((The output, its log-sum-exp), what stores the new token at its places in the cache's arrays)."""
        (q, k, v), schedule = new, self.schedule
        softmax = Softmax.of(q, scale, schedule.keys_per_slot, schedule.interpret)

        def store(places: list[Ref]) -> None:
            self.mail.publish(places[0], k, VECTOR)
            self.mail.publish(places[1], v, VECTOR)

        state = self._fold(softmax.add, softmax.begin(), keys, slots, min(schedule.tuning.key_slots, self.ring.stages))
        return softmax.merge(state, k, v, is_last, self.scratch.reduction), store

    def _over_codes(self, new: list[jax.Array], scale: Any, is_last: Any, keys: Keys, slots: jax.Array) -> Any:
        """The same for a quantised cache."""
        cores = codes.QuantizedCores(self.schedule.block.dim, scale, self.schedule.cache_bits, self.schedule.interpret)
        smem: Ref = self.scratch.token
        for index, vector in enumerate(new):
            mosaic.store(smem.at[index], vector.astype(jnp.float32))
        shared, token = Shared([], self.scratch.reduction), Token(smem.at[:1], smem.at[1], smem.at[2])

        def add(state: Any, slots: list[Any], first: jax.Array, end: jax.Array) -> Any:
            return cores.add_run(state, slots[0] if self.schedule.interpret else self._arrays(slots[0]), first, end)

        state = self._fold(add, cores.begin(shared, cores.load_token(shared, token), is_last), keys, slots, 1)
        return cores.merge(shared.reduction, state), lambda places: cores.append(places, token)

    def _arrays(self, slot: Ref) -> list[Ref]:
        """A slot's part of each of a quantised cache's arrays."""
        shapes = [(self.schedule.keys_per_slot, *cache.shape[2:]) for cache in self.caches]
        starts = [sum(map(math.prod, shapes[:index])) for index in range(len(shapes))]
        return [slot.at[pl.ds(at, math.prod(shape))].reshape(shape) for at, shape in zip(starts, shapes, strict=True)]

    def _fold[State](self, add: Callable[..., State], state: State, keys: Keys, slots: jax.Array, count: int) -> State:
        """Folds `add(state, count slots, their first live token, the end of those)`. The last slot repeats to fill."""
        ring, size = self.ring, self.schedule.keys_per_slot
        end = jnp.minimum(keys.end, keys.start + keys.slots * size)

        def read(step: jax.Array) -> Any:
            if isinstance(ring, Ring):
                return ring.wait(step)
            head, start, _ = ring.read(step)
            return [cache.at[head, pl.ds(start, size)] for cache in self.inputs.matrices["cache"]]

        def turn(index: jax.Array, state: State) -> State:
            first, top = slots + index * count, keys.start + index * count * size
            steps = [jnp.minimum(first + at, slots + keys.slots - 1) for at in range(count)]
            state = add(state, list(map(read, steps)), keys.first - top, end - top)
            if isinstance(ring, Ring):
                ring.release(first, count, end=slots + keys.slots)
            return state

        with jax.named_scope("keys"):
            return lax.fori_loop(0, div(keys.slots + count - 1, count), turn, state)


def _swap_halves(x: jax.Array, interpret: bool) -> jax.Array:
    """[dim] in `VECTOR`, where a warp's threads have a pair each of every 64 -> its second half, and then its first."""
    if interpret or len(x) > 64:
        return jnp.concatenate([x[len(x) // 2 :], x[: len(x) // 2]])

    @plgpu.inline_mgpu(arg_types=(VECTOR,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, VECTOR))
    def swap(_: Any, array: Any) -> Any:
        return array_of([shuffled(array.registers.item(), (thread_index() + 16) % 32)], x.shape, VECTOR)

    return swap(x)
