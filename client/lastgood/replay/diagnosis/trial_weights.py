"""The weights that a trial can run on: the failing step's, those of the start, and those from before any checkpoint."""

from collections.abc import Callable
from typing import Any

import torch

from lastgood.intercept.patch import Patch
from lastgood.replay.diagnosis.experiments import Trial
from lastgood.replay.runtime import state
from lastgood.replay.runtime.player import Player
from lastgood.replay.standins.traffic import traffic


class TrialWeights:
    def __init__(self, player: Player) -> None:
        self._player, self._models = player, player.models
        self._startup, self._unloaded = state.StateCopy(), state.StateCopy()
        self.at_failure: state.StateCopy | None = None  # once the failing step has begun
        Patch("torch.nn:Module.load_state_dict", self._keeping_unloaded, "keeps untrained weights").apply()

    def _keeping_unloaded(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def load_state_dict(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not self._player.result.started:
                traffic.has_loaded_checkpoint = True
                self._unloaded.add([*module.parameters(), *module.buffers()])
            return original(module, *args, **kwargs)

        return load_state_dict

    @property
    def are_loaded(self) -> bool:
        """Whether the script has put weights from a checkpoint in its model."""
        return self._unloaded.differs_from(self._startup)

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
        if trial.weights == "unloaded":
            self._unloaded.restore()
        state.clear_gradients(self._models)
