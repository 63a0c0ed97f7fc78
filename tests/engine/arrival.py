"""Control over when jobs reach an engine's step loop, for tests that depend on which jobs share a batch."""

from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def arriving_together(engine):
    """Hold back the jobs that are submitted in the block, and then send them to the step loop in one message.

    Otherwise a tiny model can finish one job before the next is submitted, and then nothing is batched or preempted.
    """
    commands = []
    with patch.object(engine._step_loop, "send", commands.append):
        yield
    engine._step_loop._connection.send(commands)
