"""A stage's work. Also the process of each stage after the first."""

import gc
import os
import sys
import threading
import time
from typing import cast

import torch
from torch import distributed

from engine.config import ModelInfo
from engine.errors import ModelError
from engine.executor.pipeline.launch import UNANSWERED, Place
from engine.executor.pipeline.ring import LoadCommand, Ring, Store, open_store, stage_config
from engine.model.loading.loader import check_weights, load_runner
from engine.model.paged.runner import PagedRunner

BEAT_S = 1


class Part:
    """The layers that this process holds."""

    runner: PagedRunner

    def __init__(self, ring: Ring, place: Place) -> None:
        self._ring, self._place = ring, place

    def obey(self, order: LoadCommand) -> list[ModelInfo | ModelError | None]:
        """Pass the order on, carry it out, and return every stage's answer."""
        if self._place.rank + 1 < self._place.stages:
            self._ring.send(order)
        answer: ModelInfo | ModelError | None = None
        try:
            config = stage_config(order.config, self._place.rank)
            if order.only_check:
                check_weights(config)
            else:
                vars(self).pop("runner", None)
                gc.unfreeze()  # Or the old weights would stay.
                runner, answer = load_runner(config)
                self.runner = cast("PagedRunner", runner)
                gc.freeze()
        except ModelError as error:
            answer = error
        answers = self._ring.gather(answer)
        if all(isinstance(each, ModelInfo) and each.device.startswith("cuda") for each in answers):
            cards = self._ring.gather(str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid))
            if len(set(cards)) == len(cards):  # NCCL refuses two ranks on one card.
                self._ring.use_nccl()
        return answers


def _serve(ring: Ring, place: Place) -> None:
    part = Part(ring, place)
    while True:
        message, states = ring.receive()
        if isinstance(message, LoadCommand):
            part.obey(message)
        elif place.rank + 1 < place.stages:
            ring.send(message, part.runner.relay(message, states))
        else:
            ring.send(part.runner.sample(message, part.runner.forward(message, states))())


def _beat(store: Store, rank: int) -> None:
    """Tell the first stage that this one lives, and end with it, whatever the other thread is doing."""
    try:
        while True:
            store.add(f"beats/{rank}", 1)
            time.sleep(BEAT_S)
    finally:
        os._exit(1)


def main(place: Place) -> None:
    try:
        store = open_store(place)
    except distributed.DistError:
        sys.exit(UNANSWERED)
    if store.add(f"joined/{place.rank}", 1) > 1:  # The first stage has not yet missed this one's forerunner.
        sys.exit(1)
    threading.Thread(target=_beat, args=(store.clone(), place.rank), daemon=True).start()
    try:
        _serve(Ring(store, place, int(store.get("in_flight"))), place)
    except RuntimeError as error:
        if "gloo" not in str(error):  # A neighbour's end is for the first stage to report.
            raise
        os._exit(1)


if __name__ == "__main__":
    main(Place(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4])))
