"""The main program of every rank but 0."""

import gc
import os
import sys
import threading
import traceback

from torch import distributed

from engine.errors import ModelError
from engine.executor.ranks.heartbeats import join_ranks
from engine.executor.ranks.launch import EXIT_NO_FIRST_RANK, Rendezvous
from engine.executor.ranks.rank import Rank
from engine.executor.ranks.store import open_store, write_failure


def main() -> None:
    """Join the rank 0 that the command line names, and serve it until it stops."""
    rank, host, port = sys.argv[1:]
    gc.freeze()  # Loading a model collects garbage several times, which need not visit torch and transformers.
    try:
        store = open_store(Rendezvous(int(rank), host, int(port)))
    except distributed.DistError:
        sys.exit(EXIT_NO_FIRST_RANK)
    if not join_ranks(store, int(rank)):
        sys.exit(1)
    try:
        Rank(store, int(rank)).serve_forever()
    except ModelError as error:
        write_failure(store, error)
        threading.Event().wait()  # Rank 0 reports the error and ends, which ends this process too.
    except Exception as error:
        if "gloo" not in str(error):  # Otherwise another rank has ended, and rank 0 reports that.
            traceback.print_exc()
        os._exit(1)  # An orderly exit could wait for ever for a collective that is under way.


if __name__ == "__main__":
    main()
