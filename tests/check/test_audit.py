"""`audit`, and `repair` with no target, on caches that the real hf has built."""

import json
import os
import shutil
from collections import Counter
from functools import cache as memoized

import pytest
from filelock import FileLock

import fetchsafe
from fetchsafe.check import hashes
from mock_hub import MockHub, faults
from tests.support import caches, environment, witness
from tests.support.builders import INDEX, KIB, shard_name
from tests.support.caches import MODEL, Cached
from tests.support.folders import assert_holds, write_files
from tests.support.origins import faults_in, flip, link, notes_in, refuse, run, state_of, timeless

pytestmark = pytest.mark.slow

ONE, TWO = shard_name(1), shard_name(2)
SIZE = len(MODEL[TWO])
current_only = pytest.mark.parametrize("cached", ["current"], indirect=True)
old_only = pytest.mark.parametrize("cached", ["0.x"], indirect=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    with MockHub() as source:
        model = caches.publish(source)
        yield source, model, memoized(lambda r: caches.build(r, source, tmp_path_factory.mktemp("built") / "hub"))


@pytest.fixture
def hub(source, home, make_hub, monkeypatch):
    """The same repos, with a log and faults for this test alone."""
    mirror = make_hub(mirror_of=source[0])
    environment.point_at(monkeypatch, mirror.url)
    return mirror


@pytest.fixture(params=caches.RELEASES)
def cached(request, source, hub, cache):
    _, model, built = source
    shutil.copytree(built(request.param), cache, symlinks=True)
    return Cached(request.param, cache, model)


def warnings_of(cache):
    return witness.cache_warnings(cache)


def assert_healed(cached, warnings):
    assert_holds(witness.cached_snapshot(cached.cache, "org/model"), MODEL)
    assert warnings_of(cached.cache) <= warnings
    assert fetchsafe.audit(offline=True).status == "verified"


def drop_everywhere(cached, name):
    for snapshot in cached.snapshot.parent.iterdir():
        (snapshot / name).unlink()
    cached.blob(name).unlink()


def hide(cached, name):
    write_files(cached.root / ".no_exist" / cached.snapshot.name, {name: b""})


def write_ref(cached, data):
    (cached.root / "refs/main").write_bytes(data)


# How to do the damage, the file and the kinds that may name it, and the bytes that mending it fetches.
DAMAGE = {
    "wrong blob": (lambda c: flip(c.blob(TWO)), TWO, "mismatch", SIZE),
    "wrong plain blob": (lambda c: flip(c.blob("README.md"), 3), "README.md", "mismatch", len(MODEL["README.md"])),
    "truncated blob": (lambda c: os.truncate(c.blob(TWO), 64 * KIB), TWO, "truncated", SIZE - 64 * KIB),
    "empty blob": (lambda c: os.truncate(c.blob(TWO), 0), TWO, "empty", SIZE),
    "dangling link": (lambda c: c.blob(TWO).unlink(), TWO, "dangling-link", SIZE),
    "link to nowhere": (lambda c: link(c.snapshot / TWO, "../../blobs/gone"), TWO, "dangling-link", 0),
    "missing shard": (lambda c: drop_everywhere(c, TWO), TWO, "missing", SIZE),
    "missing link": (lambda c: (c.snapshot / TWO).unlink(), TWO, "missing", 0),
    "empty ref": (lambda c: write_ref(c, b""), "refs/main", "bad-ref", 0),
    "ref with a newline": (lambda c: write_ref(c, c.snapshot.name.encode() + b"\n"), "refs/main", "bad-ref", 0),
    "false marker": (lambda c: hide(c, "config.json"), ".no_exist/{}/config.json", "false-marker", 0),
    "corrupt listing": (lambda c: write_files(c.root, {c.tree: b'{"format_'}), "trees/{}.json", "corrupt-listing", 0),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_found_offline_and_online_and_mended_with_the_fewest_bytes(cached, hub, damage):
    spoil, path, kind, cost = DAMAGE[damage]
    warnings = warnings_of(cached.cache)
    spoil(cached)
    before = state_of(cached.cache)

    offline = fetchsafe.audit(offline=True)
    assert not hub.log.requests()
    online = fetchsafe.audit()
    assert faults_in(offline) == faults_in(online) == {path.format(cached.snapshot.name): kind}
    assert (offline.exit_code, online.bytes_to_fetch) == (1, cost)
    if kind != "mismatch":
        assert faults_in(fetchsafe.audit(quick=True, offline=True)) == faults_in(offline)
    assert fetchsafe.repair(dry_run=True).bytes_to_fetch == cost
    assert state_of(cached.cache) == before

    # Without a saved listing, only the Hub knows which blob a name belongs to.
    needs_hub = cost or (cached.release == "0.x" and path == TWO)
    report = fetchsafe.repair(offline=not needs_hub)
    assert (report.status, report.bytes_fetched, hub.log.bytes_served()) == ("verified", cost, cost)
    assert {finding.kind for finding in report.repaired} == {kind}
    assert_healed(cached, warnings)


def test_after_all_damage_at_once_the_real_tools_accept_the_cache(cached, hub, capsys):
    flip(cached.blob(ONE))
    os.truncate(cached.blob(TWO), 5000)
    cached.blob(shard_name(3)).unlink()
    cached.relink(INDEX, "README.md")
    for name in ("ref with a newline", "false marker", "corrupt listing"):
        DAMAGE[name][0](cached)

    assert run(capsys, "repair").code == 0

    caches.run_hf("current", hub, cached.cache, ["cache", "verify", "org/model", "--fail-on-missing-files"])
    load = (
        "import huggingface_hub as h; h.snapshot_download('org/model'); h.hf_hub_download('org/model', 'config.json')"
    )
    caches.run_python(cached.release, load, cache=cached.cache, HF_HUB_OFFLINE="1")
    assert_holds(cached.snapshot, MODEL)


def test_a_healthy_cache_is_proven_without_the_network_and_each_file_is_hashed_once(cached, hub, monkeypatch):
    fork = cached.copy_as("fork")
    cached.share(TWO, fork)
    (fork / "blobs" / cached.blob(ONE).name).unlink()
    os.link(cached.blob(ONE), fork / "blobs" / cached.blob(ONE).name)
    hashed, original, events = Counter(), hashes.hash_file, []

    def counting(path, *rest):
        hashed[os.stat(path).st_ino] += 1
        return original(path, *rest)

    monkeypatch.setattr(hashes, "hash_file", counting)
    before = state_of(cached.cache)

    report = fetchsafe.audit(progress=events.append)

    assert (report.status, report.findings, hub.log.requests()) == ("verified", [], [])
    assert {(t.repo, t.repo_type, len(t.commits)) for t in report.targets} == {
        ("org/model", "model", 2),
        ("org/fork", "model", 2),
        ("org/data", "dataset", 1),
        ("org/app", "space", 1),
    }
    assert hashed == {path.stat().st_ino: 1 for path in cached.cache.glob("*/snapshots/**/*") if path.is_file()}
    assert any(event.done == event.total > 3 * SIZE for event in events)
    assert fetchsafe.repair().repaired == []
    assert state_of(cached.cache) == before


@pytest.mark.parametrize("swapped", [False, True])
def test_a_link_to_the_wrong_blob_is_never_fine(cached, hub, swapped):
    cached.relink(TWO, ONE)
    if swapped:
        cached.relink(ONE, TWO)
    has_listing = cached.release == "current"

    assert fetchsafe.audit(offline=True).exit_code == (1 if has_listing else 3)
    assert fetchsafe.audit(quick=True).exit_code == (1 if has_listing else 0)
    assert faults_in(fetchsafe.audit()) == dict.fromkeys([TWO, ONE][: 1 + swapped], "wrong-link")
    assert fetchsafe.repair(offline=has_listing).ok
    assert hub.log.bytes_served() == 0
    assert_holds(cached.snapshot, MODEL)


def test_a_marker_that_hides_a_file_which_was_never_fetched(cached):
    (cached.snapshot / "README.md").unlink()
    cached.blob("README.md").unlink()
    hide(cached, "README.md")
    assert list(faults_in(fetchsafe.audit()).values()) == ["false-marker"]
    assert fetchsafe.repair().ok


@current_only
@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("edit", [lambda files: files.pop(TWO), lambda files: files[TWO].update(size=5)])
def test_a_wrong_listing_is_blamed_and_not_the_healthy_file(cached, hub, edit, offline):
    listing = json.loads(cached.tree.read_bytes())
    edit(listing["files"])
    cached.tree.write_bytes(json.dumps(listing).encode())
    assert faults_in(fetchsafe.audit(offline=offline)) == {f"trees/{cached.tree.name}": "corrupt-listing"}
    assert fetchsafe.repair(offline=offline).ok
    assert hub.log.bytes_served() == 0


@current_only
@pytest.mark.parametrize("spoil", [flip, os.unlink, lambda path: os.truncate(path, 9000)])
def test_a_bad_shared_payload_is_itself_replaced_once(cached, hub, spoil):
    fork = cached.copy_as("fork")
    payload = cached.share(TWO, fork)
    spoil(payload)
    assert {f.repo for f in fetchsafe.audit(offline=True).findings} == {"org/model", "org/fork"}

    assert fetchsafe.repair().status == "verified"

    assert payload.read_bytes() == MODEL[TWO]
    assert cached.blob(TWO).resolve() == (fork / "blobs" / cached.blob(TWO).name).resolve() == payload.resolve()
    assert hub.log.bytes_served() <= SIZE


@current_only
@pytest.mark.parametrize("named", [False, True])
def test_a_bad_payload_that_no_snapshot_uses_is_taken_out_of_reach(cached, named):
    payload = cached.share(TWO)
    cached.blob(TWO).unlink()
    shutil.copy(payload, cached.blob(TWO))
    assert fetchsafe.audit(offline=True).ok
    flip(payload)
    report = fetchsafe.verify(cached.cache, offline=True) if named else fetchsafe.audit(offline=True)
    assert list(faults_in(report).values()) == ["bad-shared-blob"]

    report = fetchsafe.repair(cached.cache if named else None, offline=True)

    assert report.ok and not payload.exists()
    assert os.path.isfile(report.repaired[0].moved_to)


def test_a_good_copy_elsewhere_in_the_cache_serves_offline(cached):
    cached.copy_as("fork")
    flip(cached.blob(TWO))
    cached.blob(ONE).unlink()
    assert fetchsafe.repair(offline=True).status == "verified"
    assert_holds(cached.snapshot, MODEL)


def test_what_is_not_damage(cached, capsys):
    for name in (ONE, TWO, shard_name(3)):
        drop_everywhere(cached, name)
    hide(cached, "added_tokens.json")
    litter = {"blobs/" + "a" * 64: b"x" * 3000, f"blobs/{'b' * 64}.incomplete": b"y" * 2000, "refs/.DS_Store": b"\0"}
    litter[f"blobs/{'c' * 64}.lock"] = b""  # as the Rust client leaves them
    write_files(cached.root, litter | {cached.snapshot / "._config.json": b"\0\5\x16\7"})
    write_files(cached.cache / ".locks" / cached.root.name, {f"{'b' * 64}.lock": b""})
    link(cached.snapshot / "alias", "notes")
    assert not list((cached.cache / "models--org--elsewhere").glob("snapshots/*"))

    for options in ({}, {"offline": True}, {"quick": True}):
        report = fetchsafe.audit(**options)
        if options and cached.release == "0.x":  # only a listing shows that the partial is not of the absent weights
            assert (report.exit_code, faults_in(report)) == (3, {".": "unproven"})
            continue
        assert report.ok
        assert {f.kind: f.size for f in report.findings} == {
            "orphan-blob": 3000,
            "abandoned-partial": 2000,
            "no-weights": None,
        }
    text = run(capsys, "audit").stdout
    assert "\nno weights " in text and "1 unused file, 3.0 kB" in text and "fetchsafe clean" in text
    before = state_of(cached.cache)
    assert fetchsafe.repair().ok and state_of(cached.cache) == before


@current_only
def test_a_link_that_the_user_added_does_not_discredit_the_listing(cached):
    link(cached.snapshot / "model.safetensors", ONE)
    cached.relink("other.safetensors", TWO)
    assert faults_in(fetchsafe.audit(offline=True)) == {"model.safetensors": "shadowing"}


@pytest.mark.parametrize("keeps_blobs", [True, False])
def test_a_cache_without_symlinks(cached, tmp_path, keeps_blobs):
    copy = Cached(cached.release, shutil.copytree(cached.cache, tmp_path / "copy"), cached.repo)
    for blob in [] if keeps_blobs else list(copy.cache.glob("*/blobs/*")):
        blob.unlink()
    assert fetchsafe.audit(copy.cache).findings == []
    assert fetchsafe.audit(copy.cache, offline=True).status == ("verified" if copy.tree.exists() else "unchecked")

    flip(copy.snapshot / TWO)
    assert faults_in(fetchsafe.audit(copy.cache)) == {TWO: "mismatch"}
    report = fetchsafe.repair(cache_dir=copy.cache)
    assert (report.status, report.bytes_fetched) == ("verified", 0)
    assert_holds(copy.snapshot, MODEL)


@current_only
@pytest.mark.parametrize("edit", [lambda files: files.pop(TWO), lambda files: files[TWO].update(lfs_sha256="0" * 64)])
def test_a_wrong_listing_in_a_cache_without_symlinks_is_replaced(cached, hub, tmp_path, edit):
    copy = Cached(cached.release, shutil.copytree(cached.cache, tmp_path / "copy"), cached.repo)
    listing = json.loads(copy.tree.read_bytes())
    edit(listing["files"])
    copy.tree.write_bytes(json.dumps(listing).encode())
    assert faults_in(fetchsafe.audit(copy.cache)) == {f"trees/{copy.tree.name}": "corrupt-listing"}
    assert fetchsafe.repair(cache_dir=copy.cache).ok
    assert fetchsafe.audit(copy.cache, offline=True).findings == []
    assert hub.log.bytes_served() == 0


@old_only
def test_damage_to_every_blob_is_not_taken_for_invented_names(cached):
    for blob in cached.root.glob("blobs/*"):
        blob.write_bytes(bytes(blob.stat().st_size))
    report = fetchsafe.audit(offline=True)
    assert {f.path for f in report.findings if f.severity == "damage"} == {n for n, data in MODEL.items() if data}


@old_only
@pytest.mark.parametrize("invent", [lambda name: name[:32] + "-10", lambda name: name[::-1]])
def test_a_blob_name_that_a_mirror_invented_is_no_digest(cached, invent):
    for blob in list(cached.root.glob("blobs/*")):
        blob.rename(blob.with_name(invent(blob.name)))
    for path in [path for path in cached.root.glob("snapshots/**/*") if path.is_symlink()]:
        folder, name = os.path.split(os.readlink(path))
        link(path, os.path.join(folder, invent(name)))
    assert fetchsafe.audit(offline=True).status == "unchecked"
    assert fetchsafe.audit().status == "verified"
    assert fetchsafe.audit(quick=True).ok
    flip(cached.snapshot / TWO)
    assert fetchsafe.audit().status == "damaged"
    assert fetchsafe.repair().ok


@pytest.mark.parametrize(("code", "error"), [(404, "RepoNotFound"), (403, "GatedRepo")])
def test_a_repo_that_is_gated_or_gone_is_reported_and_left_as_it_is(cached, hub, code, error):
    os.truncate(cached.blob(TWO), 9000)
    hub.inject(faults.status(code, error_code=error))
    before = state_of(cached.cache)
    report = fetchsafe.repair()
    assert (report.exit_code, report.repaired) == (1, [])
    assert sum("cannot repair" in finding.detail for finding in report.findings) == 1
    assert state_of(cached.cache) == before


@current_only
def test_one_unreadable_repo_does_not_stop_the_rest(cached, monkeypatch):
    flip(cached.blob(TWO))
    refuse(monkeypatch, cached.cache / "datasets--org--data")
    statuses = {target.repo: target.status for target in fetchsafe.audit().targets}
    assert statuses == {"org/data": "unchecked", "org/model": "damaged", "org/app": "verified"}
    assert faults_in(fetchsafe.repair()) == {".": "unreadable"}
    assert_holds(cached.snapshot, MODEL)


def test_a_shard_that_hf_is_fetching_is_not_missing_and_one_that_it_abandoned_is_taken_over(cached, hub):
    drop_everywhere(cached, TWO)
    etag = cached.blob(TWO).name
    partial = (
        cached.root / "blobs" / (f"{etag}.incomplete" if cached.release == "0.x" else f"{etag}.0a1b2c3d.incomplete")
    )
    partial.write_bytes(MODEL[TWO][: 80 * KIB])
    with FileLock(cached.cache / ".locks" / cached.root.name / f"{etag}.lock"):
        report = fetchsafe.audit()
        assert (report.ok, notes_in(report)) == (True, {"in-progress"})
        assert fetchsafe.verify("org/model").exit_code == 3
    assert fetchsafe.repair().ok
    assert hub.log.bytes_served() == SIZE - 80 * KIB
    assert not partial.exists()


@current_only
def test_a_ref_is_not_guessed(cached):
    (cached.root / "refs/v1").unlink()
    write_ref(cached, b"")
    report = fetchsafe.repair(offline=True)
    assert report.exit_code == 1 and "fetchsafe get org/model --revision main" in report.hint
    assert fetchsafe.repair().ok
    assert (cached.root / "refs/main").read_bytes() == cached.snapshot.name.encode()


@current_only
def test_a_snapshot_that_is_not_named_after_a_commit_is_not_passed_over(cached):
    write_files(cached.root / "snapshots/main", {"config.json": b"{}"})
    assert faults_in(fetchsafe.audit()) == {"snapshots/main": "odd-snapshot"}


@current_only
def test_targets_inside_the_cache(cached, tmp_path):
    flip(cached.blob("README.md"), 3)
    link(tmp_path / "short", cached.snapshot)
    for target in ("org/model", cached.root, cached.snapshot, cached.snapshot / "README.md", tmp_path / "short"):
        assert faults_in(fetchsafe.verify(target)) == {"README.md": "mismatch"}
    for target in (cached.snapshot / TWO, cached.snapshot / "notes", "datasets/org/data"):
        assert fetchsafe.verify(target).status == "verified"
    assert fetchsafe.verify("org/model", revision="v1").status == "verified"
    assert fetchsafe.verify("org/elsewhere").exit_code == 3
    with pytest.raises(fetchsafe.NotFoundError):
        fetchsafe.verify("org/absent")
    for claim in ({"repo": "org/other"}, {"revision": "v1"}):
        with pytest.raises(fetchsafe.UsageError):
            fetchsafe.verify(cached.snapshot, **claim)


@current_only
def test_audit_prints_a_row_for_each_repo_and_then_the_damage(cached, capsys):
    os.truncate(cached.blob("README.md"), 4)
    result = run(capsys, "audit", "--offline")
    assert result.code == 1
    assert result.stdout.splitlines() == [
        "STATUS    REVISIONS      SIZE  REPO",
        "verified          1   20.5 kB  datasets/org/data",
        "damaged           2  297.0 kB  org/model",
        "verified          1      15 B  spaces/org/app",
        "",
        "org/model",
        "damaged  README.md  truncated: 4 of 10 B",
        "",
        "1 of 17 files damaged; 6 B to fetch.",
        "hint: fetchsafe repair",
    ]
    assert timeless(run(capsys, "audit", "--json").json) == timeless(fetchsafe.audit().to_json())
