"""Hooks: functions that replace an activation as the model runs. docs/studying.md shows what they are for."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

# (an activation [B, T, ...], its tokens' positions [B, T]) -> the activation's replacement
type Hook = Callable[[jax.Array, jax.Array], jax.Array]

_BLOCK_SITES = (".attn.heads", ".attn.out", ".mlp.hidden", ".mlp.out", "")


def sites(layers: int) -> list[str]:
    """Where a hook may go, in the order of the forward pass."""
    return ["embed", *(f"h.{layer}{site}" for layer in range(layers) for site in _BLOCK_SITES), "ln_f"]


def check_site(site: str, layers: int) -> None:
    if site not in sites(layers):
        in_a_block = ", ".join(f"h.N{site}" for site in _BLOCK_SITES)
        raise ValueError(
            f"unknown site {site!r}: the sites are embed, ln_f and, for N from 0 to {layers - 1}, {in_a_block}"
        )


@dataclasses.dataclass(frozen=True)
class Hooks:
    """A model's hooks during one forward pass, as one part of the model sees them."""

    by_site: Mapping[str, tuple[Hook, ...]]
    positions: jax.Array | None = None
    prefix: str = ""
    reached: set[str] = dataclasses.field(default_factory=set)

    def within(self, name: str) -> "Hooks":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.by_site

    def __call__(self, name: str, x: jax.Array) -> jax.Array:
        """x, after each hook at this site."""
        for hook in self.by_site.get(site := self.prefix + name, ()):
            self.reached.add(site)
            new = hook(x, self.positions)  # type: ignore[arg-type]
            if (shape := getattr(new, "shape", new)) != x.shape:
                raise ValueError(
                    f"the hook at {site!r} must return an array of its input's shape {x.shape}, got {shape}"
                )
            x = jnp.asarray(new, x.dtype)
        return x

    def check_reached(self) -> None:
        if missed := self.by_site.keys() - self.reached:
            raise ValueError(
                f"the hook at {min(missed)!r} never ran, since the module that holds that site was replaced or"
                " removed: hook another site"
            )


NO_HOOKS = Hooks({})
