"""A model's whole decode step in one persistent kernel."""

from pallas_kernels.ops.decode_step.api import decode_step
from pallas_kernels.ops.decode_step.kernel import unsupported
from pallas_kernels.ops.decode_step.reference import Step
from pallas_kernels.ops.decode_step.weights import Block, Layer, Matrices, Stack, stack

__all__ = ["Block", "Layer", "Matrices", "Stack", "Step", "decode_step", "stack", "unsupported"]
