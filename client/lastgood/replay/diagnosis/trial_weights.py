"""The weights that a trial can run on: the failing step's, those of the start, and those from before any checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from lastgood.intercept.patch import Patch
from lastgood.replay.diagnosis.experiments import Trial
from lastgood.replay.runtime import state
from lastgood.replay.runtime.player import Player
from lastgood.replay.standins.traffic import traffic
from lastgood.system.imports import when_imported
from lastgood.tensors.torch_private import local_part

_UNTRAINED_SPREAD = 0.02


def _holds_weights(loaded: Any, depth: int = 2) -> bool:
    if not (depth and isinstance(loaded, Mapping)):
        return isinstance(loaded, torch.nn.Module)
    return any(str(key).endswith("weight") or _holds_weights(part, depth - 1) for key, part in loaded.items())


def _make_untrained(name: str, tensor: torch.Tensor, generator: torch.Generator) -> None:
    """Gives a parameter the usual first values: small ones in a matrix, 0 in a bias, and else 1. A mask stays."""
    if (own := local_part(tensor)) is not None and own.is_floating_point():
        values = torch.full(own.shape, 0.0 if name.endswith("bias") else 1.0, device="cpu")
        if own.dim() > 1:
            values.normal_(0, _UNTRAINED_SPREAD, generator=generator)
        state.assign(tensor, values.where(own.isfinite().cpu(), own.detach().cpu()))


class TrialWeights:
    def __init__(self, player: Player) -> None:
        self._player, self._models = player, player.models
        self._startup, self._unloaded = state.StateCopy(), state.StateCopy()
        self._has_read_checkpoint = False
        self.at_failure: state.StateCopy | None = None  # once the failing step has begun
        Patch("torch.nn:Module.load_state_dict", self._keeping_unloaded, "keeps untrained weights").apply()
        Patch("torch:load", self._noting(_holds_weights), "sees a checkpoint").apply_everywhere()
        reader = Patch("safetensors:safe_open", self._noting(lambda _: True), "sees a checkpoint")
        when_imported("safetensors", lambda _: reader.apply_everywhere())

    def _keeping_unloaded(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def load_state_dict(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not self._player.result.started:
                traffic.has_loaded_checkpoint = True
                self._unloaded.add([*module.parameters(), *module.buffers()])
            return original(module, *args, **kwargs)

        return load_state_dict

    def _noting(self, is_checkpoint: Callable[[Any], bool]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            def read(*args: Any, **kwargs: Any) -> Any:
                loaded = original(*args, **kwargs)
                self._has_read_checkpoint |= not self._player.result.started and is_checkpoint(loaded)
                return loaded

            return read

        return wrap

    @property
    def are_made_up(self) -> bool:
        """Whether untrained weights have to be invented: a model of `from_pretrained` never had any."""
        return self._has_read_checkpoint and not self._unloaded.differs_from(self._startup)

    @property
    def are_loaded(self) -> bool:
        """Whether the script has put weights from a checkpoint in its model."""
        return self._has_read_checkpoint or self._unloaded.differs_from(self._startup)

    def keep_new(self) -> None:
        for saved in filter(None, (self._startup, self.at_failure)):
            saved.add_new(self._models)

    def keep_at_failure(self) -> None:
        self.at_failure = state.StateCopy().add_new(self._models).add_optimizers(self._models)

    def restore_for(self, trial: Trial) -> None:
        assert self.at_failure
        self.at_failure.restore()
        self._player.shards.use_recorded(trial.weights == "recorded")
        if trial.weights != "recorded":
            self._player.weights.load([])
            self._startup.restore()
        if trial.weights == "unloaded" and self.are_made_up:
            generator = torch.Generator().manual_seed(0)
            for weight in (weight for weight in self._models.weights() if not weight.is_buffer):
                _make_untrained(weight.name, weight.tensor, generator)
        elif trial.weights == "unloaded":
            self._unloaded.restore()
        state.clear_gradients(self._models)
