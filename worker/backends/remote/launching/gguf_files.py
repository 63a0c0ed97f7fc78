"""Finds the GGUF file that the operator means, on this machine or on the Hub, and gives it a revision."""

import logging
import os
import re
from hashlib import blake2b
from pathlib import Path

import huggingface_hub

from fleet.errors import InputError
from fleet.weights import GGUF_REVISION_PREFIX
from fleet.wording import join_with_and

log = logging.getLogger(__name__)

_SHARD_NUMBER = re.compile(r"-(\d{5})(?=-of-\d{5}\.gguf$)")
_FIRST_SHARD = "-00001"
_SAMPLES = 256
_SAMPLE_BYTES = 4096


def names_gguf(model: str) -> bool:
    """Whether the name is that of a GGUF file or repository, or of a folder with such a file."""
    if Path(model).is_dir():
        return any(Path(model).glob("*.gguf"))
    return ":" in model or "gguf" in model.lower()


def find_gguf(name: str, revision: str | None = None) -> Path:
    """`name` is a file, a folder, REPOSITORY, REPOSITORY:QUANTIZATION or REPOSITORY:FILE. Downloads what is needed."""
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 - pathlib raises an error for an unknown user.
    if path.exists() and revision:
        raise InputError(f"{name} is on this machine and has no revisions, so leave --revision out.", code="no_gguf")
    if path.is_file():
        return path
    if path.is_dir():
        return path / _choose(name, [file.name for file in path.glob("*.gguf")], wanted="")
    repository, _, wanted = name.partition(":")
    if repository.lower().endswith(".gguf") or repository.startswith(("/", ".", "~")):
        raise InputError(f"The GGUF file {name} does not exist.", code="no_gguf")
    try:
        return _download(repository, wanted, revision)
    except InputError:
        raise
    except Exception as error:  # The errors of the Hub's HTTP library differ between its versions.
        cause, _, _ = str(error).strip().partition("\n")
        raise InputError(
            f"Cannot get a GGUF file of {repository} from the Hugging Face Hub. Check the spelling, the network and,"
            f" for a gated model, HF_TOKEN. If the Hub cannot list its files, name one as {repository}:FILE.gguf."
            f" ({cause})",
            code="no_gguf",
        ) from error


def gguf_revision(file: Path) -> str:
    """The file's name, and a digest of evenly spaced samples of it and of its other shards."""
    digest = blake2b(digest_size=8)
    for name in _shards(file.name, [sibling.name for sibling in file.parent.glob("*.gguf")]):
        size = (file.parent / name).stat().st_size
        with (file.parent / name).open("rb") as shard:
            for sample in range(_SAMPLES):
                shard.seek(size * sample // _SAMPLES)
                digest.update(shard.read(_SAMPLE_BYTES))
    return f"{GGUF_REVISION_PREFIX}{file.name}#{digest.hexdigest()}"


def _download(repository: str, wanted: str, revision: str | None) -> Path:
    filenames = _list_files(repository, wanted, revision)
    first_shard, *other_shards = _shards(_choose(repository, filenames, wanted), filenames)
    log.info("The worker fetches %s of %s, unless it is in the cache.", first_shard, repository)
    path = Path(huggingface_hub.hf_hub_download(repository, first_shard, revision=revision))
    commit = path.parents[first_shard.count("/")].name  # The cache names a commit's folder after it.
    for shard in other_shards:
        huggingface_hub.hf_hub_download(repository, shard, revision=commit)
    return path


def _list_files(repository: str, wanted: str, revision: str | None) -> list[str]:
    """Without the Hub's list, a file that is named in full can still come from the cache, or from a mirror."""
    try:
        return huggingface_hub.list_repo_files(repository, revision=revision)
    except Exception:
        if wanted.endswith(".gguf"):
            return [wanted]
        raise


def _choose(place: str, filenames: list[str], wanted: str) -> str:
    """The one model that is meant. Quantizations give different results, so none is chosen for the operator."""
    models = sorted(name for name in filenames if _is_model(name))
    if wanted in models:
        return wanted
    quantization = re.compile(rf"(^|[-_./]){re.escape(wanted)}({_FIRST_SHARD}-of-\d+)?\.gguf$", re.IGNORECASE)
    matching = [name for name in models if not wanted or quantization.search(name)]
    if len(matching) == 1:
        return matching[0]
    if not models:
        raise InputError(f"{place} has no GGUF file. Name one with --engine-model.", code="no_gguf")
    separator = "/" if Path(place).is_dir() else ":"
    raise InputError(
        f"{place} has {join_with_and(models)}. Choose one, as in --engine-model {place}{separator}{models[0]}",
        code="no_gguf",
    )


def _is_model(filename: str) -> bool:
    """llama.cpp is given only the first shard. An mmproj file holds the part of a model that reads images."""
    shard = _SHARD_NUMBER.search(filename)
    is_later_shard = shard is not None and shard[0] != _FIRST_SHARD
    return filename.endswith(".gguf") and "mmproj" not in filename.lower() and not is_later_shard


def _shards(first: str, filenames: list[str]) -> list[str]:
    return sorted({first, *(name for name in filenames if _SHARD_NUMBER.sub(_FIRST_SHARD, name) == first)})
