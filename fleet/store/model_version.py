"""Whether a stored run came from the same version of a model as a new run of the same rows would.

A version is the weights, and the workers' settings that change results. What is not known is taken to be the same.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fleet.weights import has_weights, is_commit
from fleet.wording import join_with_and

if TYPE_CHECKING:
    from engine.config import ModelInfo

_SETTINGS = {"dtype": "precision", "template": "chat template", "overrides": "--hf-overrides"}
"""The keys of a worker's setup that change results, and what messages call them."""


def setup_of(info: "ModelInfo") -> dict[str, str]:
    """What a worker with this model generates with."""
    return {"revision": info.revision, "dtype": info.precision, "template": info.template, "overrides": info.overrides}


@dataclass(frozen=True, slots=True)
class ModelVersion:
    weights: str | None = None
    settings: Mapping[str, set[str]] = field(default_factory=dict)
    """The values of each setting. There are several if the workers differ."""

    @classmethod
    def of_setups(cls, weights: str | None, setups: Iterable[Mapping[str, str]]) -> "ModelVersion":
        settings = defaultdict(set)
        for setup in setups:
            for name in _SETTINGS:
                settings[name].add(setup.get(name, ""))
        return cls(weights, dict(settings))

    @classmethod
    def of_stored_run(cls, weights: str | None, setups_json: list[str]) -> "ModelVersion":
        return cls.of_setups(weights, map(json.loads, setups_json))

    def has_other_weights_than(self, stored: "ModelVersion") -> bool:
        if self.weights is None or stored.weights is None:
            return False
        return not has_weights(self.weights, stored.weights)

    def difference_from(self, stored: "ModelVersion") -> str | None:
        """Return a clause that says how this differs from a stored run's version, or None if it does not."""
        if self.has_other_weights_than(stored):
            if is_commit(str(stored.weights)):
                return f"it belongs to revision {stored.weights} of the model, and this one to {self.weights}"
            return "the files in the model's folder have changed since it was enqueued"
        for name, description in _SETTINGS.items():
            old = stored.settings.get(name)
            new = self.settings.get(name)
            if not old or not new or old & new:
                continue
            if name == "dtype":
                return f"its precision is {join_with_and(sorted(old))}, and this one's is {join_with_and(sorted(new))}"
            return f"its workers' {description} was different"
        return None
