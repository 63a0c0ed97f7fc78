"""Workers in the background, one for each device."""

import logging
import os
import subprocess
from collections.abc import Mapping
from hashlib import blake2b
from pathlib import Path

from fleet.errors import InputError, UnavailableError
from fleet.local.daemon import Daemon, last_lines, own_command, stop_all
from fleet.local.home import Home
from fleet.settings import Settings

log = logging.getLogger(__name__)

_KEPT, _TEMPORARY = "worker", "run-worker"


class LocalWorkers:
    """A `temporary` worker ends with the command that started it, even if that is killed."""

    def __init__(
        self,
        settings: Settings,
        model: str,
        engine_flags: Mapping[str, object] | None = None,
        *,
        temporary: bool = False,
    ) -> None:
        """`engine_flags` are fields of `EngineFlags`. They override this process's TOKENMILL_* variables."""
        self._home = Home(settings.home)
        self._model = model
        self._temporary = temporary
        self._engine_flags = engine_flags or {}
        flag_variables = {
            f"TOKENMILL_{name.upper()}": str(value) for name, value in self._engine_flags.items() if value is not None
        }
        self._environment = os.environ | settings.as_variables() | flag_variables
        self.daemons: list[Daemon] = []

    def warn_of_unused_flags(self) -> None:
        """Engine flags reach only the workers that this object has started."""
        if self._engine_flags and not (self.daemons and all(daemon.child for daemon in self.daemons)):
            names = ", ".join(f"--{name.replace('_', '-')}" for name in self._engine_flags)
            log.warning(
                "%s had no effect on workers that were running already, or on results that were stored already."
                " To restart the workers with other settings, run `fleet down` first.",
                names,
            )

    def start(self) -> None:
        """Start those that do not run yet."""
        if not self.daemons:
            digest = blake2b(self._model.encode(), digest_size=2).hexdigest()
            name = f"{_TEMPORARY if self._temporary else _KEPT}-{Path(self._model).name[:60]}-{digest}"
            self.daemons = [Daemon(self._home, f"{name}-{index}") for index in range(_count_devices(self._environment))]
        command = own_command("worker", "start", f"--model={self._model}")
        with self._home.control():
            for daemon in self.daemons:
                if daemon.pid or daemon.child:
                    continue
                if self._temporary:
                    daemon.start([*command, "--stop-with-stdin"], stdin=subprocess.PIPE, env=self._environment)
                else:
                    daemon.start(command, env=self._environment)

    def check(self) -> None:
        """Raise the cause if every worker that was started here has ended."""
        started = [daemon for daemon in self.daemons if daemon.child]
        if started and not any(daemon.pid for daemon in started):
            raise ending_of(started[0])

    def stop(self) -> None:
        stop_all([daemon for daemon in self.daemons if daemon.child])


def kept_workers(home: Home) -> list[Daemon]:
    return [Daemon(home, path.name) for path in sorted(home.pids.glob(f"{_KEPT}-*"))]


def ending_of(daemon: Daemon) -> InputError | UnavailableError:
    errors = [line for line in last_lines(daemon.log, 3) if line.startswith("Error: ")]
    if errors and daemon.child and daemon.child.wait() == InputError.exit_status:
        return InputError(errors[-1].removeprefix("Error: "))
    return UnavailableError(daemon.last_words())


def _count_devices(environment: Mapping[str, str]) -> int:
    done = subprocess.run(
        own_command("worker", "devices"), env=environment, capture_output=True, text=True, check=False
    )
    said = done.stderr.strip()
    if done.returncode == UnavailableError.exit_status:
        raise UnavailableError(said.rpartition("Error: ")[2])
    if done.returncode:
        raise UnavailableError(f"Cannot list this machine's devices: {said[-500:]}")
    if said:
        log.warning(
            "%s", said.split(" WARNING ", 1)[-1]
        )  # Such as a GPU that cannot be used. The workers say it too, but only in their logs.
    return len(done.stdout.split())
