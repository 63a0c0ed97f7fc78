"""Makes SIGTERM and SIGHUP end a command as Ctrl-C does, so that it stops what it has started."""

import os
import signal
import sys
import threading
from typing import Any

_RESEND_AFTER_S = 0.05


def interrupt_on_signals() -> None:
    """Call this from the main thread. Under nohup, SIGHUP stays ignored."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    sys.unraisablehook = _resend_lost_interrupt


def _resend_lost_interrupt(unraisable: Any) -> None:
    """Python drops an exception that is raised inside a `__del__`, and a signal can arrive while one runs."""
    if not issubclass(unraisable.exc_type, KeyboardInterrupt):
        sys.__unraisablehook__(unraisable)
        return
    timer = threading.Timer(_RESEND_AFTER_S, os.kill, (os.getpid(), signal.SIGTERM))
    timer.daemon = True
    timer.start()
