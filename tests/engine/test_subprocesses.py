"""The processes that hold a model."""

import signal
import subprocess

from engine.subprocesses import STOP_SIGNALS, start_module


def test_a_child_outlives_the_signals_to_stop_from_its_birth_and_its_parent_still_gets_them():
    with start_module("json.tool", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        for signal_number in STOP_SIGNALS:
            child.send_signal(signal_number)
        assert child.communicate(b"7") == (b"7\n", None)
    assert child.returncode == 0
    assert signal.pthread_sigmask(signal.SIG_BLOCK, ()).isdisjoint(STOP_SIGNALS)
