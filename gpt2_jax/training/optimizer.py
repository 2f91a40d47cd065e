"""The default optimizer."""

import jax
import optax


def adamw(
    learning_rate: optax.ScalarOrSchedule, *, weight_decay: float = 0.01, max_grad_norm: float | None = 1.0
) -> optax.GradientTransformation:
    """Clipping by the global norm, then AdamW, which decays the matrices but not the biases and norms."""
    matrices = lambda parameters: jax.tree.map(lambda array: array.ndim > 1, parameters)  # noqa: E731
    clip = optax.clip_by_global_norm(max_grad_norm) if max_grad_norm else optax.identity()
    return optax.chain(clip, optax.adamw(learning_rate, weight_decay=weight_decay, mask=matrices))


def warmup_cosine(peak: float, steps: int, warmup_steps: int) -> optax.Schedule:
    """Rises in a line to `peak` over `warmup_steps`, then falls along a cosine to a tenth of it. No step has rate 0."""
    decay_steps = max(steps, warmup_steps + 1)
    return optax.warmup_cosine_decay_schedule(peak / (warmup_steps + 1), peak, warmup_steps, decay_steps, peak / 10)
