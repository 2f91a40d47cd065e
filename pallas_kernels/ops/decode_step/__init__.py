"""A model's whole decode step, or many, in one persistent kernel."""

from pallas_kernels.ops.decode_step.api import Loop, decode_step
from pallas_kernels.ops.decode_step.kernel import unsupported
from pallas_kernels.ops.decode_step.reference import Step
from pallas_kernels.ops.decode_step.tuning import most_rows
from pallas_kernels.ops.decode_step.weights import Block, Layer, Matrices, Stack, stack

__all__ = ["Block", "Layer", "Loop", "Matrices", "Stack", "Step", "decode_step", "most_rows", "stack", "unsupported"]
