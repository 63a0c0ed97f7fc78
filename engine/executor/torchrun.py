"""Running under torchrun, which starts the same command once for each rank. Importing this does not import torch."""

from engine.executor.pipeline.launch import Place, follow


def join_torchrun(stages: int) -> bool:
    """Return whether torchrun started this process.

    Only rank 0 goes on to make an engine. Any other rank serves its part of the model here, and never returns.
    """
    place = Place.from_torchrun(stages)
    if place and place.rank:
        follow(place)
    return place is not None
