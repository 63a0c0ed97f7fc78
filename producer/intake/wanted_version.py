"""Works out which version of a model would generate a run that is enqueued now."""

import logging
from collections import Counter
from dataclasses import dataclass, replace

from fleet.errors import TokenmillError
from fleet.store.database import Database
from fleet.store.intake import is_stored
from fleet.store.model_version import ModelVersion
from fleet.store.reloads import wanted_reload
from fleet.store.run_weights import weights_of_active_runs
from fleet.store.workers import live_workers
from producer.local_models import LocalModels

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class VersionFinder:
    local_models: LocalModels
    starts_workers: bool
    """Whether the caller will start workers, with this machine's settings, if the model has none."""

    def find(self, db: Database, model: str, work: str, name: str | None) -> ModelVersion:
        """`work` and `name` are the new run's. They only serve to skip a slow check that could change nothing."""
        workers = live_workers(db, model)
        was_reloaded = wanted_reload(db, model).number > 0
        weights = None
        if not was_reloaded:
            own_weights = Counter(worker.own_weights for worker in workers if worker.own_weights)
            most_common = max(own_weights, key=own_weights.__getitem__, default=None)
            weights = self.local_models.folder_weights(model) or most_common
        # A worker that has other weights loaded may have another chat template too, until it restarts.
        setups = [worker.setup for worker in workers if worker.setup and worker.weights in (None, weights)]
        version = ModelVersion.of_setups(weights, setups)
        if workers or not self.starts_workers:
            return version

        # A new worker would go on with an unfinished run's commit, so this run must name its own.
        needs_commit = weights is None and not was_reloaded and weights_of_active_runs(db, model)
        if not needs_commit and not is_stored(db, work, name, version):
            return version
        try:
            setup = self.local_models.describe_setup(model)
        except TokenmillError as error:
            log.warning("Cannot check whether the model has changed since an earlier run. %s", error)
            return version
        version = ModelVersion.of_setups(weights, [setup])
        if weights is None and not was_reloaded:
            return replace(version, weights=setup["revision"])
        return version
