"""A run's newest `TrainState` on disk. Orbax writes it in the background, and it counts only once it is whole."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from gpt2_jax.training.state import LossScale, TrainState


class Checkpoints:
    """Every process must make the same calls, on a folder that all of them see."""

    def __init__(self, folder: Path) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        self._folder, self._manager = folder, ocp.CheckpointManager(folder, options=options)

    def save(self, step: int, state: TrainState) -> None:
        self._manager.save(step, args=ocp.args.StandardSave(_stored(state)), force=True)

    def restore(self, state: TrainState) -> TrainState:
        """The newest, on the devices that `state` is on, which need not be those that saved it. `state` is used up."""
        if (step := self._manager.latest_step()) is None:
            return state
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), _stored(state))
        for array in jax.tree.leaves(state):
            array.delete()  # Two states may not fit.
        try:
            stored = self._manager.restore(step, args=ocp.args.StandardRestore(shapes))
        except Exception as error:  # Orbax raises many kinds, and some are plain.
            raise ValueError(
                f"cannot resume from {self._folder / str(step)}, which is damaged or was made with another optimizer"
                f" ({str(error).strip().partition('\n')[0]:.200}): pass the same one, or start again with"
                " overwrite=True (--overwrite)"
            ) from error
        optimizer_state = jax.tree.unflatten(jax.tree.structure(state.optimizer_state), stored.pop("optimizer", []))
        loss_scale = LossScale(**stored.pop("loss_scale"))
        return dataclasses.replace(state, **stored, optimizer_state=optimizer_state, loss_scale=loss_scale)

    def close(self) -> None:
        """Waits for one that is being written."""
        self._manager.close()


def _stored(state: TrainState) -> dict[str, Any]:
    """Plain containers, so that what is on disk does not depend on the names of our classes or of optax's."""
    stored = {"parameters": state.parameters, "step": state.step, "key": state.key}
    leaves = jax.tree.leaves(state.optimizer_state)
    return stored | {"loss_scale": state.loss_scale._asdict()} | ({"optimizer": leaves} if leaves else {})
