"""A model's whole decode step in one persistent kernel."""

from pallas_kernels.ops.decode_step.api import decode_step
from pallas_kernels.ops.decode_step.kernel import unsupported
from pallas_kernels.ops.decode_step.reference import Step
from pallas_kernels.ops.decode_step.weights import Block, Layer, Stack, Tables, stack

__all__ = ["Block", "Layer", "Stack", "Step", "Tables", "decode_step", "stack", "unsupported"]
