"""The producer's temporary files, when their folder has no room."""

import tempfile

import pytest

from fleet.errors import InputError
from producer.temporary_file import temporary_file
from tests.disks import fill, small_disk


@pytest.fixture
def temporary_disk(tmp_path, monkeypatch):
    with small_disk(tmp_path / "disk", 1) as disk:
        monkeypatch.setattr(tempfile, "tempdir", str(disk))
        yield disk


@pytest.mark.parametrize("size", [1, 2_000_000])  # The single byte waits in the buffer until the file is closed.
def test_a_full_disk_is_named(temporary_disk, size):
    fill(temporary_disk)
    with pytest.raises(InputError, match=f"holds {temporary_disk} is full.*TMPDIR") as raised, temporary_file() as file:
        file.write(bytes(size))
    assert raised.value.code == "temporary_file_failed"


def test_a_folder_that_has_gone_is_an_expected_error(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(InputError, match="TMPDIR"):
        temporary_file()
