"""What version 1 of each format stored must keep opening whole. Add samples for a new version; never edit these."""

import hashlib
import json
import os

import pytest

import fetchsafe
from fetchsafe.stores.hf_cache.pulled import is_pulled, pulled_files
from tests.support.folders import assert_holds, write_files

BIG = bytes(range(1, 256)) * 8300
FILES = {"a.txt": b"hello", "big.bin": BIG, "part.bin": BIG[:3000]}
COMMIT = "d35a4fe72b523ea9c7d40dbb267c2eed7c8c7eb3"
A_DIGEST = "git-sha1:b6fc4c620b67d95f953a5c1c1230aaab5db5a1b0"
BIG_HEX = "687c26a11546eb41811671d956d10e7df26a079b27e9703e9c3f0531eced3aa3"
PART_HEX = "ae679deb9c7b88d92fe492f51cba5007005d67b302bfef2a077b4eff19fae600"

RECORD_1 = (
    f'{{"version": 1, "repo": "org/model", "type": "model", "commit": "{COMMIT}", '
    '"endpoint": "http://127.0.0.1:38109", "revisions": ["main"], "updated": 1798183892.3263557, "whole": true, '
    '"sound": null, "selected": ["a.txt", "big.bin", "part.bin"], "pending": ["a.txt", "big.bin", "part.bin"], '
    f'"files": {{"a.txt": [5, "{A_DIGEST}", null, null], '
    f'"big.bin": [2116500, "sha256:{BIG_HEX}", "f415512c9d2566f9823880cd7031d63c6fd4b94c", '
    '"a2f2e28bca2c182c671d64d1d696a03325014299a5254161d8c7f4b137a62493"], '
    f'"part.bin": [3000, "sha256:{PART_HEX}", "f6ac6ed7ceb2af9e14e109a98f2b1c9be4891f8b", '
    '"b2485ab8fb5c8c4b06b26edf10144f11b1c60a990a54d9f0728043c536d3c164"]}, "checksum": "de7d8877be2d6b94"}'
)
RECORD_2 = (
    f'{{"version": 2, "repo": "org/model", "type": "model", "registry": "modelscope", "commit": "{COMMIT}", '
    '"endpoint": null, "revisions": ["master"], "updated": 1.0, "whole": true, "folders": [], "sound": null, '
    f'"selected": ["a.txt"], "pending": [], "files": {{"a.txt": [5, "{A_DIGEST}", null, null]}}, '
    '"checksum": "805692120b6c6551"}'
)
RECORD_1_WITH_ASKED = (
    f'{{"version": 1, "repo": "org/model", "type": "model", "commit": "{COMMIT}", "endpoint": null, '
    '"revisions": ["main"], "updated": 1.0, "whole": true, "folders": [], "sound": null, '
    '"asked": {"revision": "main", "by_lock": false, "selections": [{"exclude": ["*.md"], "weights": "auto"}]}, '
    f'"selected": ["a.txt"], "pending": [], "files": {{"a.txt": [5, "{A_DIGEST}", null, null]}}, '
    '"checksum": "e670608e11a8ac4f"}'
)
FILE_NOTE_1 = (
    f'{{"version": 1, "name": "mine.txt", "repo": "org/model", "type": "model", "commit": "{COMMIT}", '
    f'"path": "a.txt", "size": 5, "digest": "{A_DIGEST}"}}'
)
FILE_NOTE_1_WITH_REVISION = FILE_NOTE_1.replace('"path"', '"revision": "v1", "path"')
JOURNAL_1 = b'{"version": 1, "adopted": null}\n' + bytes.fromhex(
    "0000000000000000 e803000000000000 00cad7c5148ae45a 00000000 933572dd"
)
BLOCKS_1 = b"fetchsafe blocks 1\n" + bytes.fromhex("54f09c7a221b7a0f 25dc9d7cca33c3c0 e2a4348d9e961ab6")
LOCK_1 = f"""{{"version": 1, "repos": [
  {{"repo": "org/model", "type": "model", "revision": "main", "commit": "{COMMIT}",
    "selection": {{"include": ["*.txt"]}},
    "files": {{"a.txt": {{"size": 5, "digest": "{A_DIGEST}"}}}}}}]}}"""


def test_a_record_keeps_its_format(tmp_path):
    write_files(tmp_path, FILES | {f".fetchsafe/records/{COMMIT}.json": RECORD_1})
    assert fetchsafe.verify(tmp_path, offline=True).status == "verified"
    (tmp_path / "part.bin").unlink()
    assert [(f.path, f.kind) for f in fetchsafe.verify(tmp_path, offline=True).findings] == [("part.bin", "missing")]


def test_a_record_without_what_was_asked_is_updated_by_its_files(scope, tmp_path):
    scope.add_repo("org/model", {"a.txt": b"newer"})
    write_files(tmp_path, {"a.txt": b"hello", f".fetchsafe/records/{COMMIT}.json": RECORD_2})
    assert fetchsafe.update(tmp_path).status == "updated"
    assert_holds(tmp_path, {"a.txt": b"newer"})


def test_a_record_keeps_an_update_from_telling_another_endpoint_its_name(hub, tmp_path):
    write_files(tmp_path, FILES | {f".fetchsafe/records/{COMMIT}.json": RECORD_1})
    assert fetchsafe.list_models(tmp_path).models[0].revision == "main"
    assert [finding.kind for finding in fetchsafe.update(tmp_path).findings] == ["other-endpoint"]
    assert hub.log.requests() == []


def test_what_was_asked_keeps_its_format(hub, tmp_path):
    hub.add_repo("org/model", {"a.txt": b"hello", "b.csv": b"new", "README.md": b"new"})
    write_files(tmp_path, {"a.txt": b"hello", f".fetchsafe/records/{COMMIT}.json": RECORD_1_WITH_ASKED})
    assert fetchsafe.update(tmp_path).status == "updated"
    assert_holds(tmp_path, {"a.txt": b"hello", "b.csv": b"new"})


@pytest.mark.parametrize(("note", "revision"), [(FILE_NOTE_1, None), (FILE_NOTE_1_WITH_REVISION, "v1")], ids=["", "v1"])
def test_a_note_on_a_single_file_keeps_its_format(tmp_path, note, revision):
    name = hashlib.sha256(b"mine.txt").hexdigest()[:32]
    write_files(tmp_path, {"mine.txt": b"hello", f".fetchsafe/files/{name}.json": note})
    assert fetchsafe.verify(tmp_path / "mine.txt", offline=True).status == "verified"
    assert [(m.repo, m.revision) for m in fetchsafe.list_models(tmp_path).models] == [("org/model", revision)]


def test_a_record_from_a_later_release_is_not_overwritten(hub, tmp_path):
    repo = hub.add_repo("org/model", FILES)
    record = {f".fetchsafe/records/{repo['main'].sha}.json": '{"version": 3}'}
    write_files(tmp_path, record)
    with pytest.raises(fetchsafe.DiskError, match="newer fetchsafe"):
        fetchsafe.get("org/model", local_dir=tmp_path)
    assert [(tmp_path / name).read_text(encoding="ascii") for name in record] == [*record.values()]


def test_a_partial_and_its_journal_keep_their_format(hub, tmp_path):
    hub.add_repo("org/model", FILES)
    stem = f".fetchsafe/partial/{PART_HEX}.8afff5c6"
    # Only the journal can tell that what follows the first 1,000 bytes is not the file's.
    write_files(tmp_path, {f"{stem}.idle.part": BIG[:1000] + b"junk" * 100, f"{stem}.journal": JOURNAL_1})
    assert fetchsafe.get("org/model", "part.bin", local_dir=tmp_path).bytes_fetched == 2000


def test_block_sums_keep_their_format(hub, tmp_path):
    hub.add_repo("org/model", {"big.bin": BIG})
    write_files(tmp_path, {"big.bin": BIG[:-1] + b"!", f".fetchsafe/blocks/{BIG_HEX}": BLOCKS_1})
    assert fetchsafe.get("org/model", local_dir=tmp_path).bytes_fetched == len(BIG) % 2**20
    assert_holds(tmp_path, {"big.bin": BIG})


def test_a_stamp_keeps_its_format(hub, tmp_path):
    hub.add_repo("org/model", {"a.txt": b"hello"})
    stat = os.stat(write_files(tmp_path, {"a.txt": b"hello"}) / "a.txt")
    line = json.dumps([1, "a.txt", A_DIGEST, 5, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino])
    write_files(tmp_path, {".fetchsafe/stamps.jsonl": f"\n{line}\n"})
    assert [file.state for file in fetchsafe.get("org/model", local_dir=tmp_path).files] == ["unchanged"]


def test_a_lock_file_of_version_2_keeps_its_format(tmp_path):
    text = LOCK_1.replace('"version": 1', '"version": 2').replace('"model", ', '"model", "registry": "modelscope", ')
    write_files(tmp_path, {"copy/a.txt": b"hello", "fetchsafe.lock": text})
    report = fetchsafe.verify(tmp_path / "copy", lock=tmp_path / "fetchsafe.lock", offline=True)
    assert (report.status, report.targets[0].repo) == ("verified", "modelscope://org/model")


def test_a_record_of_version_2_keeps_its_format(tmp_path):
    write_files(tmp_path, {"a.txt": b"hello", f".fetchsafe/records/{COMMIT}.json": RECORD_2})
    report = fetchsafe.verify(tmp_path, offline=True)
    assert (report.status, report.targets[0].repo) == ("verified", "modelscope://org/model")


def test_a_lock_file_keeps_its_format(tmp_path):
    write_files(tmp_path, {"copy/a.txt": b"hello", "fetchsafe.lock": LOCK_1})
    assert fetchsafe.verify(tmp_path / "copy", lock=tmp_path / "fetchsafe.lock", offline=True).status == "verified"


BATCH_1 = ".fetchsafe/aside/.cache/huggingface/20261229-235419-380999-a9c9"
UNDO_NOTES_1 = {
    f"{BATCH_1}/a.txt": b"mine",
    f"{BATCH_1}.undo/1798588460249388310-5338": (
        '{"version": 1, "path": "a.txt", "visible": "a.txt", "name": "a.txt", "repo": "org/model", '
        f'"repo_type": "model", "commit": "{COMMIT}", "new_digest": "{A_DIGEST}", "new_size": 5, '
        f'"whole": "{BATCH_1}/a.txt", "link": null, "mtime_ns": null, "stretches": null}}\n'
    ).encode(),
    f"{BATCH_1}.undo/1798588460193735370-701e": (
        '{"version": 1, "path": "big.bin", "visible": "big.bin", "name": "big.bin", "repo": "org/model", '
        f'"repo_type": "model", "commit": "{COMMIT}", "new_digest": "sha256:{BIG_HEX}", "new_size": 2116500, '
        '"whole": null, "link": null, "mtime_ns": 1798588458934942587, "stretches": {"length": 1048579, '
        '"zeros": [[0, 1024]], "data": [[1048576, 1048579]], "checksum": "0daf44dbee5fd685ab3e04ab7676a8bd"}}\nend'
    ).encode(),
}


def test_the_notes_on_replaced_files_keep_their_format(tmp_path, cli):
    write_files(tmp_path, FILES | UNDO_NOTES_1)
    assert cli("repair", "--undo", tmp_path).code == 0
    assert_holds(tmp_path, FILES | {"a.txt": b"mine", "big.bin": bytes(1024) + BIG[1024 : 1 << 20] + b"end"})


def test_the_notes_on_pulled_files_keep_their_format(tmp_path):
    root, home = tmp_path / "models--org--model", f"blobs/{BIG_HEX}"
    note = f'{{"version": 1, "home": "{home}", "size": 2116500, "digest": "sha256:{BIG_HEX}", "names": ["big.bin"]}}'
    write_files(root / ".fetchsafe/pulled", {"0f.json": note.encode(), f"{COMMIT}.snapshot": b'{"version": 1}'})
    (file,) = pulled_files(str(tmp_path))
    assert (file.home, file.size, file.digest.hex, file.names) == (home, len(BIG), BIG_HEX, ["big.bin"])
    assert is_pulled(str(root), COMMIT)
