"""What `verify` finds in a folder, and how it says so."""

import os
from pathlib import Path

import pytest

import fetchsafe
from fetchsafe.check import hashes
from tests.support.builders import INDEX, KIB, safetensors_bytes, shard_name, sharded_model
from tests.support.folders import write_files
from tests.support.origins import faults_in, flip, link, notes_in, overwrite, refuse, run, timeless

FILES = sharded_model()
ONE, TWO, THREE = (shard_name(number) for number in (1, 2, 3))
SAMPLES = Path(__file__).parents[3] / "shared" / "samples"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 65900\n"


@pytest.fixture
def folder(hub, tmp_path):
    hub.add_repo("org/model", FILES)
    return write_files(tmp_path / "model", FILES)


def verify(folder, **options):
    return fetchsafe.verify(folder, repo="org/model", **options)


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("truncated", FILES[TWO][:-1]),
        ("truncated", FILES[TWO][:20]),
        ("surplus", FILES[TWO] + b"more"),
        ("empty", b""),
        ("zeroed", bytes(len(FILES[TWO]))),
        ("lfs-pointer", POINTER),
        ("web-page", b"<!DOCTYPE html><html><title>Sign in</title></html>"),
        ("error-body", b'{"error": "Entry not found"}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_structural_damage_is_named_with_or_without_an_origin(folder, kind, data):
    (folder / TWO).write_bytes(data)
    for report in (verify(folder), verify(folder, quick=True), fetchsafe.verify(folder, quick=True)):
        assert (report.exit_code, faults_in(report)) == (1, {TWO: kind})
    assert [(f.path, f.kind) for f in fetchsafe.verify(folder).findings if f.severity == "damage"] == [(TWO, kind)]


def test_only_hashing_sees_a_hole_and_quick_says_that_it_did_not(folder, hub, capsys, monkeypatch):
    overwrite(folder / TWO, 16 * KIB, bytes(8 * KIB))
    (finding,) = verify(folder).findings
    assert (finding.kind, finding.offset, finding.bytes_to_fetch) == ("zeroed", 16 * KIB, 8 * KIB)
    hub.log.clear()
    monkeypatch.delattr(hashes, "hash_file")
    result = run(capsys, "verify", "--quick", folder)
    assert (result.code, hub.log.requests()) == (0, [])
    assert "Contents were not checked" in result.stdout and "verified" not in result.stdout


def test_an_earlier_hash_is_not_trusted(folder):
    fetchsafe.get("org/model", local_dir=folder)
    times = (folder / TWO).stat()
    flip(folder / TWO)
    os.utime(folder / TWO, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert faults_in(fetchsafe.verify(folder)) == {TWO: "mismatch"}


def test_a_set_is_missing_parts_only_if_it_is_partly_here(folder):
    (folder / TWO).unlink()
    assert faults_in(verify(folder)) == faults_in(fetchsafe.verify(folder, quick=True)) == {TWO: "missing"}
    for name in (ONE, THREE):
        (folder / name).unlink()
    assert faults_in(verify(folder)) == {".": "no-weights"}


def test_a_recorded_selection_decides_what_is_missing(folder, tmp_path):
    part = tmp_path / "part"
    fetchsafe.get("org/model", [ONE, INDEX, "config.json"], local_dir=part)
    assert fetchsafe.verify(part).findings == []
    (part / "config.json").unlink()
    assert faults_in(fetchsafe.verify(part)) == {"config.json": "missing"}


def test_files_that_the_repo_lacks_have_no_say_and_are_not_counted_as_proven(folder):
    write_files(
        folder, {"mine.safetensors": safetensors_bytes(), "notes.txt": b"x", f"._{ONE}": b"\0\5", ".DS_Store": b""}
    )
    link(folder / "gone", "nowhere")
    link(folder / "loop", ".")
    report = verify(folder)
    assert (report.status, notes_in(report), report.targets[0].files) == ("verified", {"extra"}, len(FILES))


def test_a_linked_subfolder_is_checked(hub, tmp_path):
    hub.add_repo("org/model", {f"unet/{name}": data for name, data in FILES.items()} | {"a.txt": b"a"})
    folder = write_files(tmp_path / "model", {"a.txt": b"a"})
    link(folder / "unet", write_files(tmp_path / "other disk", FILES))
    flip(folder / "unet" / TWO)
    assert faults_in(verify(folder)) == {f"unet/{TWO}": "mismatch"}


def test_an_unreadable_subfolder_is_unchecked_and_stops_nothing(hub, tmp_path, monkeypatch):
    files = FILES | {"vae/config.json": b"{}"}
    hub.add_repo("org/model", files)
    folder = write_files(tmp_path / "model", files | {"private/x": b""})
    flip(folder / TWO)
    for name in ("vae", "private"):
        refuse(monkeypatch, folder / name)
    assert faults_in(verify(folder)) == {TWO: "mismatch", "vae": "unreadable"}


def test_a_file_that_cannot_be_read_is_unchecked(folder, monkeypatch):
    def failing(*_):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(hashes, "hash_file", failing)
    report = verify(folder)
    assert (report.exit_code, set(faults_in(report).values())) == (3, {"unreadable"})


@pytest.mark.parametrize("quick", [False, True])
def test_nothing_proves_nothing(hub, tmp_path, quick):
    hub.add_repo("org/model", FILES)
    assert faults_in(fetchsafe.verify(tmp_path, quick=quick)) == {".": "nothing-there"}
    write_files(tmp_path, {"other.safetensors": safetensors_bytes()})
    assert faults_in(verify(tmp_path, quick=quick)) == {".": "nothing-there"}


def test_a_faithful_copy_of_a_broken_file_is_exit_4_and_damage_outranks_it(hub, tmp_path, capsys):
    files = FILES | {ONE: FILES[ONE][:-100]}
    hub.add_repo("org/model", files)
    folder = write_files(tmp_path / "model", files)
    for command in (["verify"], ["verify", "--quick"], ["repair"]):
        result = run(capsys, *command, folder, "--repo", "org/model")
        assert result.code == 4 and "downloading again will not help" in result.stdout
    assert hub.log.bytes_served() == 0
    flip(folder / TWO)
    assert verify(folder).exit_code == 1


def test_the_json_document_is_the_apis_report(folder, capsys):
    os.truncate(folder / TWO, 40_000)
    result = run(capsys, "verify", folder, "--repo", "org/model", "--json")
    assert timeless(result.json) == timeless(verify(folder).to_json())
    assert (result.code, result.json["schema"], result.json["status"]) == (1, 1, "damaged")
    (finding,) = result.json["findings"]
    expected = {"path": TWO, "kind": "truncated", "severity": "damage", "repo": "org/model", "size": 40_000}
    assert finding.items() >= (expected | {"expected_size": len(FILES[TWO])}).items()
    failure = run(capsys, "verify", folder / "absent", "--json")
    assert (failure.code, failure.json["status"], failure.json["findings"]) == (3, "error", [])


def test_verify_prints_its_findings_a_summary_and_a_hint(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert run(capsys, "verify", "model").stdout.splitlines() == [
        "not checked  5 files  the structure is sound, but the contents could not be verified: the repo is not known",
        "No damage found, but not all contents could be verified.",
        f"hint: nothing says where {folder} came from: add --guess to send folders' names to the Hub, "
        "or use the verify command on it, with --repo",
    ]
    os.truncate(folder / TWO, 40_000)
    assert run(capsys, "verify", "model", "--repo", "org/model").stdout.splitlines() == [
        f"damaged  {TWO}  truncated: 40.0 of 65.9 kB, cuts 2 tensors",
        "1 of 5 files damaged; 25.9 kB to fetch.",
        "hint: fetchsafe repair model --repo org/model",
    ]


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the folder of real sample files is not beside the repo")
@pytest.mark.parametrize("quick", [False, True])
def test_no_false_alarm_on_real_samples(quick):
    findings = fetchsafe.verify(SAMPLES, quick=quick).findings
    assert [f.path for f in findings if f.severity in ("damage", "upstream")] == ["lfs_pointer.safetensors"]
