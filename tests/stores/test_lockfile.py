import json

import pytest

from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import Digest, Entry, FileList, RepoId
from fetchsafe.names.selection import Selection
from fetchsafe.stores.lockfile import LockedRepo, read_lock, update_lock

COMMIT, SHA = "c" * 40, "5" * 64
TEXT = f"""\
{{
  "version": 1,
  "repos": [
    {{
      "repo": "org/model",
      "type": "model",
      "revision": "main",
      "commit": "{COMMIT}",
      "selection": {{"exclude": ["*.md"], "weights": "auto"}},
      "files": {{
        "a.bin": {{"size": 7, "digest": "sha256:{SHA}"}},
        "模型/é.txt": {{"size": 0, "digest": "git-sha1:{"1" * 40}"}}
      }}
    }}
  ]
}}
"""
ENTRIES = [Entry("模型/é.txt", 0, Digest("git-sha1", "1" * 40)), Entry("a.bin", 7, Digest("sha256", SHA))]
PIN = LockedRepo(
    FileList(RepoId("org/model"), COMMIT, {entry.path: entry for entry in ENTRIES}, whole=False),
    "main",
    Selection(exclude=("*.md",), weights="auto"),
)


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "my.lock").write_bytes(text.encode(encoding))
    return read_lock(str(tmp_path / "my.lock"))


def test_the_format_is_sorted_with_a_line_to_a_file(tmp_path):
    update_lock(str(tmp_path / "my.lock"), [PIN])
    assert (tmp_path / "my.lock").read_bytes() == TEXT.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("text", [TEXT, TEXT.replace("\n", "\r\n"), json.dumps(json.loads(TEXT))], ids=range(3))
def test_line_ends_marks_and_layout_change_nothing(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding).repos == [PIN]


@pytest.mark.parametrize("name", ["../a", "x/../../a", "/etc/a", "C:/a", "..\\a", ".git/hooks/a", ".fetchsafe/a", ""])
def test_a_path_outside_the_folder_is_refused(tmp_path, name):
    with pytest.raises(UsageError, match="is unsafe"):
        read(tmp_path, TEXT.replace('"a.bin"', json.dumps(name)))


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ('"version": 1', '"version": 3', "from a newer fetchsafe"),
        ('"type": "model"', '"type": "model", "registry": "modelscope"', "only repos of the Hub"),
        ('"type": "model"', '"type": "model", "registry": "https://elsewhere"', "registry"),
        ('"version": 1', '"version": 0', "no version 0"),
        ('"version": 1', '"version": true', "'version' is missing"),
        ("  ]\n}\n", "", "line"),
        ('      "type"', '<<<<<<< HEAD\n      "type"', "merge conflict"),
        ('"org/model"', '"../model"', "invalid"),
        ('"type": "model"', '"type": "../x"', "invalid"),
        (COMMIT, "main", "invalid"),
        ('"main"', '"../../x"', "not a revision"),
        ('"size": 7', '"size": -7', "impossible"),
        ('"size": 7', '"size": "7"', "'size'"),
        (SHA, SHA[:-1], "not a digest"),
        ("sha256:", "md5:", "not a digest"),
        ("模型/é.txt", "a.bin", "appears twice"),
        ('"weights": "auto"', '"weights": 1', "'weights'"),
        ('"exclude"', '"exlude"', "'exlude'"),
        pytest.param(TEXT, "", "empty", id="empty"),
        pytest.param(TEXT, "[" * 100_000, "nested", id="nested"),
    ],
)
def test_a_malformed_lock_is_refused_by_name(tmp_path, old, new, why):
    with pytest.raises(UsageError) as refusal:
        read(tmp_path, TEXT.replace(old, new))
    assert "my.lock" in refusal.value.message
    assert why in refusal.value.message.replace(str(tmp_path), "")
