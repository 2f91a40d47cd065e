"""How a model is quantised, and where its quantised matrices go."""

import dataclasses
from typing import Any, Self

import jax
from flax import nnx

from gpt2_jax.models import Linear, Model
from gpt2_jax.models.dtypes import BITS
from pallas_kernels.common.quantized import GROUP_SIZES, Int4Matrix, Int8Matrix, QuantizedMatrix


@dataclasses.dataclass(frozen=True)
class QuantizationConfig:
    """Of the blocks' matrices. The embedding and the head are always int8."""

    bits: int
    group_size: int | None  # the inputs that share a scale. An int8 row has only one.

    @classmethod
    def parse(cls, kind: str, group_size: int | None) -> Self:
        if not isinstance(kind, str) or kind not in BITS:
            raise ValueError(f"a model is quantised to 'int8' or 'int4', got {kind!r}")
        if kind == "int8" and group_size is not None:
            raise ValueError(f"int8 has one scale for each output: drop the group size of {group_size!r}, or use int4")
        if kind == "int4" and group_size is None:
            group_size = GROUP_SIZES[0]
        if group_size is not None and (type(group_size) is not int or group_size not in GROUP_SIZES):
            raise ValueError(f"the group size must be one of {', '.join(map(str, GROUP_SIZES))}, got {group_size!r}")
        return cls(BITS[kind], group_size)

    @classmethod
    def of(cls, model: Model) -> Self | None:
        """None if the model is not quantised."""
        weight = next((linear.weight for linear in linears(model)), None)
        if isinstance(weight, Int4Matrix):
            return cls(4, weight.group_size)
        return cls(8, None) if isinstance(weight, Int8Matrix) else None


def is_linear(node: object) -> bool:
    return type(node) is Linear


def linears(model: Model) -> list[Linear]:
    """The blocks' matrices, those inside a user's own modules too."""
    return list(filter(is_linear, jax.tree.leaves(model.h, is_leaf=is_linear)))


def frozen(matrix: QuantizedMatrix) -> Any:
    """What stands in a module in place of the matrix's `nnx.Param`. It has no gradient, so it is not one itself."""
    return nnx.data(jax.tree.map(nnx.Variable, matrix))
