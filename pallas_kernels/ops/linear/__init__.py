"""The dense layer, with its bias, activation and residual fused."""
