"""GELU, residual add and softmax on their own. The model has them fused into its other kernels."""
