"""A text file gives a row for each line, and with `documents`, a row for each file."""

import gzip

import fsspec
import pytest

from producer import InputError
from tests.producer.intake.checking import check

TEMPLATE = "{{ text }}"


def test_each_line_that_is_not_blank_is_a_row(tmp_path):
    (tmp_path / "a.txt").write_bytes('\ufeff[1] a, "b"\r\n\r\n  {c}\u2028d \n \n007'.encode())
    found = check(tmp_path / "a.txt", template=TEMPLATE)
    assert found.inputs == [{"text": '[1] a, "b"'}, {"text": "  {c}\u2028d "}, {"text": "007"}]


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_jsonl_is_still_jsonl_under_any_name(tmp_path, name):
    (tmp_path / name).write_text('{"prompt": "a"}\n')
    assert check(tmp_path / name).prompts == ["a"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"a\n\ncaf\xe9\n", "line 3: it is not UTF-8"), ("a".encode("utf-16-le"), "UTF-8"), (b"a", "--template '{{ text")],
)
def test_a_line_that_makes_no_job_is_named(tmp_path, content, cause):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        check(tmp_path / "a.txt")


FILES = {
    "b.md": b"\xef\xbb\xbfOne.\r\n\r\nTwo.\n",
    "a/[1].json": b'{"prompt": "x"}',
    "a/c.md.gz": gzip.compress(b"Three."),
    "empty.md": b"\n",
    ".git/index": b"\0",
}
DOCUMENTS = [
    {"path": "a/[1].json", "text": '{"prompt": "x"}'},
    {"path": "a/c.md.gz", "text": "Three."},
    {"path": "b.md", "text": "One.\n\nTwo.\n"},
]


@pytest.fixture
def folder(tmp_path):
    for name, content in FILES.items():
        path = tmp_path / "my docs" / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    return tmp_path / "my docs"


def documents(location, **keywords):
    return check(location, documents=True, template=TEMPLATE, **keywords)


def test_a_folder_gives_its_documents_and_says_what_it_leaves_out(folder, caplog):
    caplog.set_level("INFO")
    (folder / "loop").symlink_to(folder)
    found = documents(folder, id_field="path")
    assert found.inputs == DOCUMENTS
    assert found.ids == [row["path"] for row in DOCUMENTS]
    assert all(name in caplog.text for name in ("empty.md", ".git", "loop"))


def test_a_path_is_the_same_however_the_documents_are_named(folder, monkeypatch):
    monkeypatch.chdir(folder)
    for location in (".", "./", "../my docs/", "**", f"{folder}/**/*"):
        assert documents(location).inputs == DOCUMENTS
    assert documents("*.md").inputs == documents(folder / "b.md").inputs == DOCUMENTS[2:]


def test_a_remote_folder_is_read_like_a_local_one():
    fsspec.filesystem("memory").pipe({f"/documents/{name}": content for name, content in FILES.items()})
    assert documents("memory://documents").inputs == DOCUMENTS
    assert documents("memory://documents/*").inputs == DOCUMENTS[2:]


def test_a_file_that_is_not_text_is_named_and_can_be_skipped(folder):
    (folder / "b.png").write_bytes(b"\x89PNG")
    with pytest.raises(InputError, match=r"my docs/b\.png: it is not UTF-8 text"):
        documents(folder)
    assert documents(folder, skip_invalid=True).inputs == DOCUMENTS


def test_documents_need_files(tmp_path):
    with pytest.raises(InputError, match="no rows"):
        documents(tmp_path)
    with pytest.raises(InputError, match="needs the path of a folder"):
        documents([{"text": "a"}])
