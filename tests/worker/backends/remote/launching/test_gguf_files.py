"""Finding, downloading and making the GGUF file that llama.cpp needs."""

import os

import pytest

from fleet.errors import InputError
from worker.backends.remote.launching.gguf_conversion import convert, find_converter
from worker.backends.remote.launching.gguf_files import find_gguf, gguf_revision

SHARDS = ["BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf"]
REPOSITORY = ["README.md", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "m-F16.gguf", "mmproj-F16.gguf", *SHARDS]


@pytest.fixture
def downloads(monkeypatch):
    downloads = []

    def download(repository, filename, revision):
        downloads.append((filename, revision))
        return f"/snapshots/c0ffee/{filename}"

    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda repository, revision: REPOSITORY)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return downloads


@pytest.mark.parametrize(("wanted", "file"), [("q8_0", "m-Q8_0.gguf"), ("F16", "m-F16.gguf"), ("m-F16.gguf",) * 2])
def test_a_quantization_or_a_name_chooses_a_file_of_a_repository(downloads, wanted, file):
    assert find_gguf(f"org/m-GGUF:{wanted}", "v2").name == file
    assert downloads == [(file, "v2")]


def test_all_shards_come_from_one_commit(downloads):
    assert find_gguf("org/m-GGUF:BF16").name == "m-BF16-00001-of-00002.gguf"
    assert downloads == [(SHARDS[0], None), (SHARDS[1], "c0ffee")]


@pytest.mark.parametrize("name", ["org/m-GGUF", "org/m-GGUF:Q2_K"])
def test_no_quantization_is_chosen_for_the_operator(downloads, name):
    with pytest.raises(InputError, match=r"m-F16.gguf, m-Q4_K_M.gguf and m-Q8_0.gguf. Choose one"):
        find_gguf(name)
    assert not downloads


def test_a_file_is_found_in_its_folder_and_its_revision_follows_its_bytes(tmp_path):
    file = tmp_path / "m.gguf"
    with pytest.raises(InputError, match="does not exist"):
        find_gguf(str(file))
    file.write_bytes(b"a" * 5000)
    assert find_gguf(str(tmp_path)) == file
    before = gguf_revision(file)
    file.write_bytes(b"a" * 4999 + b"b")
    assert before.startswith("gguf:m.gguf#")
    assert gguf_revision(file) != before


def test_a_model_is_converted_once_if_the_installation_has_the_converter(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    server = tmp_path / "llama.cpp/build/bin/llama-server"
    server.parent.mkdir(parents=True)
    with pytest.raises(InputError, match=r"add --engine-model FILE\.gguf"):
        find_converter("org/m", server)

    script = tmp_path / "llama.cpp/convert_hf_to_gguf.py"
    script.write_text("import sys; open(sys.argv[-1], 'w').write(' '.join(sys.argv[1:4]))")
    converter = find_converter("org/m", server)
    made = convert(converter, str(tmp_path), None, "first", "q8_0", tmp_path / "cache")
    assert made.read_text() == f"{tmp_path} --outtype q8_0"

    script.write_text("raise SystemExit('This architecture is not supported.')")
    assert convert(converter, str(tmp_path), None, "first", "q8_0", tmp_path / "cache") == made
    with pytest.raises(InputError, match="This architecture is not supported"):
        convert(converter, str(tmp_path), None, "second", "q8_0", tmp_path / "cache")
