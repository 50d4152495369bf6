"""A folder's origin is worked out from whatever its downloader left in it."""

import shutil

import pytest

import fetchsafe
from mock_hub import faults
from tests.support.builders import safetensors_bytes, shard_name, sharded_model
from tests.support.folders import assert_holds, write_files
from tests.support.origins import SECRET, by_git, by_hf, by_hfd, by_webui, faults_in, flip, notes_in, run, state_of

FILES = sharded_model() | {"README.md": b"# Model\n\nText.\n", "vae/vae.safetensors": safetensors_bytes(seed=7)}
NEWER = FILES | sharded_model(seed=1)
ONE, TWO = shard_name(1), shard_name(2)
NOTES = (".fetchsafe/", ".cache/", ".hfd/", ".git/", "huggingface-metadata.txt")
MAKERS = {
    "fetchsafe": lambda folder, hub, repo: fetchsafe.get(repo.id, local_dir=folder).path,
    "hf": by_hf,
    "hfd": lambda folder, hub, repo: by_hfd(folder, repo, FILES, hint=repo["main"].sha),
    "webui": lambda folder, hub, repo: by_webui(folder, repo, FILES),
    "git": lambda folder, hub, repo: by_git(folder, f"https://huggingface.co/{repo.id}", FILES, repo["main"].sha),
}


@pytest.fixture
def repo(hub):
    return hub.add_repo("org/model", FILES)


@pytest.mark.parametrize("tool", MAKERS)
def test_each_origin_is_found_checked_and_repaired(hub, repo, folder, tool):
    MAKERS[tool](folder, hub, repo)
    before = state_of(folder)
    report = fetchsafe.verify(folder)
    assert (report.status, report.findings) == ("verified", [])
    assert (report.targets[0].repo, report.targets[0].files) == ("org/model", len(FILES))
    assert fetchsafe.verify(folder, offline=True).exit_code == (0 if tool in ("fetchsafe", "hf") else 3)
    assert fetchsafe.verify(folder, quick=True).status == "structure-ok"
    assert state_of(folder) == before

    flip(folder / TWO)
    (folder / ONE).unlink()
    assert faults_in(fetchsafe.verify(folder)) == {ONE: "missing", TWO: "mismatch"}
    # Alone, a file with no saved digest has no other weights to confirm the repo.
    assert faults_in(fetchsafe.verify(folder / TWO)) == {TWO: "unproven" if tool in ("hfd", "git") else "mismatch"}
    assert fetchsafe.verify([folder / "vae", folder / "config.json"]).status == "verified"
    assert fetchsafe.repair(folder).status == "verified"
    assert_holds(folder, FILES, NOTES)


@pytest.mark.parametrize("tool", MAKERS)
def test_a_repo_that_has_moved_on_is_outdated_and_is_not_updated(hub, repo, folder, tool):
    MAKERS[tool](folder, hub, repo)
    repo.commit(NEWER)
    report = fetchsafe.verify(folder)
    assert notes_in(report) == {"outdated"}
    assert faults_in(report) == {}
    flip(folder / TWO)
    assert fetchsafe.repair(folder).ok
    assert (folder / ONE).read_bytes() == FILES[ONE] and (folder / TWO).read_bytes() != NEWER[TWO]


def test_a_webui_folder_with_an_edited_config_is_not_checked_and_with_a_cut_one_damaged(repo, folder):
    by_webui(folder, repo, FILES)
    write_files(folder, {"config.json": b'{"edited": true}'})
    assert faults_in(fetchsafe.verify(folder)) == {"config.json": "unproven"}
    (folder / "config.json").write_bytes(b'{"revi')
    assert faults_in(fetchsafe.verify(folder)) == {"config.json": "truncated"}


def test_webui_notes_that_are_older_than_the_files(repo, folder):
    write_files(by_webui(folder, repo, FILES), NEWER)
    repo.commit(NEWER)
    assert fetchsafe.verify(folder).findings == []


def test_hfd_files_may_be_from_the_head_of_the_branch(repo, folder):
    by_hfd(folder, repo, NEWER, hint=repo["main"].sha)
    repo.commit(NEWER)
    report = fetchsafe.verify(folder)
    assert (report.findings, report.targets[0].commits) == ([], (repo["main"].sha,))


def test_hfd_hint_that_is_gone(repo, folder):
    assert fetchsafe.verify(by_hfd(folder, repo, FILES, hint="f" * 40)).status == "verified"


def test_hfd_folder_that_mixes_two_commits(repo, folder):
    by_hfd(folder, repo, NEWER | {TWO: FILES[TWO]}, hint=repo["main"].sha)
    repo.commit(NEWER)
    assert faults_in(fetchsafe.verify(folder)) == {TWO: "mixed-commits"}
    report = fetchsafe.repair(folder)
    assert report.ok and report.repaired[0].moved_to is None
    assert_holds(folder, NEWER, NOTES)


@pytest.mark.parametrize("name", ["added.safetensors", "data.jsonl", "run.py"])
def test_hfd_file_that_is_newer_than_the_hint_is_no_mere_extra(repo, folder, name):
    added = {name: safetensors_bytes(seed=3)}
    by_hfd(folder, repo, FILES | added, hint=repo["main"].sha)
    repo.commit(added)
    flip(folder / name)
    assert faults_in(fetchsafe.verify(folder)) == {name: "mismatch"}


def test_hfd_selection_decides_what_is_missing(repo, folder):
    by_hfd(folder, repo, FILES, hint=repo["main"].sha, include="*.json 00001")
    for name in (TWO, shard_name(3), "README.md"):
        (folder / name).unlink()
    assert fetchsafe.verify(folder).ok
    (folder / "config.json").unlink()
    assert faults_in(fetchsafe.verify(folder)) == {"config.json": "missing"}


def test_hfd_manifest_is_the_selection(repo, folder):
    by_hfd(folder, repo, {ONE: FILES[ONE]}, hint=repo["main"].sha)
    write_files(folder, {".hfd/manifest": f"1\t{ONE}\n2\tREADME.md\n3\t../outside\n"})
    for offline in (False, True):
        findings = fetchsafe.verify(folder, offline=offline).findings
        assert [finding.path for finding in findings if finding.severity == "damage"] == ["README.md"]


def test_files_that_hf_added_to_a_locked_selection_are_checked(hub, repo, folder, tmp_path):
    fetchsafe.lock("org/model", lock=tmp_path / "fetchsafe.lock", include="config.json")
    fetchsafe.get("org/model", lock=tmp_path / "fetchsafe.lock", local_dir=folder)
    by_hf(folder, hub, repo, allow_patterns=["README.md"])
    assert fetchsafe.verify(folder).targets[0].files == 2
    flip(folder / "README.md", 3)
    assert faults_in(fetchsafe.verify(folder)) == {"README.md": "mismatch"}


def test_hf_folder_with_a_wrong_listing_is_put_right_without_a_fetch(hub, repo, folder):
    by_hf(folder, hub, repo)
    (tree,) = folder.glob(".cache/huggingface/trees/*.json")
    tree.write_bytes(tree.read_bytes().replace(repo.blob(TWO).etag.encode(), b"0" * 64))
    hub.log.clear()
    assert fetchsafe.repair(folder).ok
    assert hub.log.bytes_served() == 0 and repo.blob(TWO).etag.encode() in tree.read_bytes()


def test_a_dataset_that_hfd_fetched_is_verified_as_a_dataset(hub, folder):
    repo = hub.add_repo("org/data", {"a.csv": b"1,2\n"}, type="dataset")
    report = fetchsafe.verify(by_hfd(folder, repo, {"a.csv": b"1,2\n"}, hint=repo["main"].sha))
    assert (report.status, report.targets[0].repo_type) == ("verified", "dataset")


def test_hfd_token_is_neither_echoed_nor_used(hub, repo, folder, capsys):
    by_hfd(folder, repo, FILES, hint=repo["main"].sha, token=SECRET)
    flip(folder / TWO)
    for words in (["verify"], ["verify", "--json"], ["verify", "--offline"], ["repair"]):
        result = run(capsys, *words, folder)
        assert "hfd saved an access token" in result.stdout and SECRET not in result.stdout + result.stderr
    assert not hub.log.authorized("hub")
    holders = {p.parent.name for p in folder.rglob("*") if p.is_file() and SECRET.encode() in p.read_bytes()}
    assert holders == {".hfd"}


def test_hfd_folder_of_a_repo_that_is_gone_says_why_it_is_not_repaired(hub, repo, folder):
    by_hfd(folder, repo, FILES | {TWO: b""}, hint=repo["main"].sha)
    hub.delete_repo(repo)
    report = fetchsafe.repair(folder)
    assert report.exit_code == 1
    assert any("cannot repair" in f.detail and "org/model" in f.detail for f in report.findings)


def test_hf_folder_on_another_machine_is_proven_and_needs_a_name_only_for_repair(hub, repo, folder, cache):
    by_hf(folder, hub, repo)
    shutil.rmtree(cache)
    assert fetchsafe.verify(folder, offline=True).ok
    flip(folder / TWO)
    report = fetchsafe.repair(folder)
    assert report.exit_code == 1 and "--repo" in report.hint
    repo.commit(NEWER)
    assert fetchsafe.repair(folder, repo="org/model").ok
    assert_holds(folder, FILES)


def test_hf_notes_do_not_vouch_for_another_repo_or_revision(hub, repo, folder, cache):
    by_hf(folder, hub, repo)
    hub.add_repo("org/other", NEWER)
    assert faults_in(fetchsafe.verify(folder, repo="org/other")) == {".": "other-model"}
    shutil.rmtree(cache)
    assert fetchsafe.verify(folder, revision="v2").status == "unchecked"


def test_hf_shards_from_two_commits(hub, repo, folder):
    by_hf(folder, hub, repo)
    repo.commit(NEWER)
    by_hf(folder, hub, repo, ignore_patterns=[TWO])
    assert faults_in(fetchsafe.verify(folder, offline=True)) == {TWO: "mixed-commits"}
    shutil.rmtree(folder / ".cache/huggingface/trees")  # as older releases leave it
    assert faults_in(fetchsafe.verify(folder, offline=True)) == {TWO: "mixed-commits"}
    assert fetchsafe.repair(folder).ok
    assert_holds(folder, NEWER)


def test_hf_partial_in_a_folder_is_named_and_taken_over(hub, repo, folder, capsys):
    by_hf(folder, hub, repo, ignore_patterns=[TWO])
    partial = f".cache/huggingface/download/x.{repo.blob(TWO).etag}.0a1b2c3d.incomplete"
    write_files(folder, {partial: FILES[TWO][:40_000]})
    assert f"1 unfinished download, 40.0 kB of {TWO}" in run(capsys, "verify", folder).stdout
    hub.log.clear()
    assert fetchsafe.repair(folder).findings == []
    assert hub.log.bytes_served() == len(FILES[TWO]) - 40_000


def test_hf_folder_of_a_tag_is_not_outdated_by_main(hub, repo, folder):
    repo.tag("v1", repo.head)
    repo.commit(NEWER)
    assert fetchsafe.verify(by_hf(folder, hub, repo, revision="v1")).findings == []


def test_git_clone_with_pointers_converted_text_and_a_password(repo, folder, capsys):
    changed = {TWO: repo.blob(TWO).pointer, "README.md": FILES["README.md"].replace(b"\n", b"\r\n")}
    by_git(folder, f"https://me:{SECRET}@huggingface.co/org/model.git", FILES | changed, repo["main"].sha, packed=True)
    result = run(capsys, "verify", folder)
    assert result.code == 1 and "a git-lfs pointer" in result.stdout and SECRET not in result.stdout + result.stderr
    report = fetchsafe.repair(folder)
    assert (report.status, notes_in(report)) == ("verified", {"line-endings"})
    assert [(finding.path, finding.moved_to) for finding in report.repaired] == [(TWO, None)]


@pytest.mark.parametrize("in_git", [False, True])
def test_a_clone_of_something_else_is_no_origin(hub, repo, tmp_path, in_git):
    folder = write_files(tmp_path / "model", FILES)
    if in_git:
        by_git(folder, "https://example.invalid/org/model", {}, repo["main"].sha)
    report = fetchsafe.verify(folder)
    assert (report.exit_code, set(faults_in(report).values())) == (3, {"unproven"})
    assert "--repo" in report.hint and "fetchsafe " not in report.hint


def test_repo_and_revision_override_the_record(hub, repo, folder):
    fetchsafe.get("org/model", local_dir=folder)
    repo.commit(NEWER, branch="next")
    hub.add_repo("org/copy", FILES)
    assert fetchsafe.verify(folder, revision="next").status == "damaged"
    assert fetchsafe.verify(folder, repo="org/copy").targets[0].repo == "org/copy"
    with pytest.raises(fetchsafe.NotFoundError):
        fetchsafe.verify(folder, repo="org/absent")


def test_a_lone_file_is_found_in_the_repos_subfolder(repo, folder):
    path = write_files(folder, {"vae.safetensors": FILES["vae/vae.safetensors"]}) / "vae.safetensors"
    assert fetchsafe.verify(path, repo="org/model").ok
    flip(path)
    assert fetchsafe.verify(path, repo="org/model").exit_code == 3
    path = path.rename(folder / "renamed.safetensors")
    assert fetchsafe.repair(path, repo="org/model").ok
    assert path.read_bytes() == FILES["vae/vae.safetensors"]


def test_a_folder_of_downloads_is_checked_download_by_download(hub, repo, tmp_path, capsys):
    for tool in ("fetchsafe", "hfd"):
        flip(MAKERS[tool](tmp_path / tool, hub, repo) / TWO)
    result = run(capsys, "verify", tmp_path)
    assert result.code == 1
    assert {str(tmp_path / "fetchsafe"), str(tmp_path / "hfd")} <= set(result.stdout.splitlines())
    assert fetchsafe.repair(tmp_path).ok


def test_a_hub_that_refuses_leaves_the_contents_unproven(hub, repo, folder):
    by_hfd(folder, repo, FILES, hint=repo["main"].sha)
    hub.inject(faults.status(403, error_code="GatedRepo"))
    assert fetchsafe.verify(folder).status == "unchecked"


@pytest.mark.parametrize("junk", [b"", b"\xff\0\xfe", b"[1]", b'{"id": 5, "siblings": 7}', b"url: [\nurl = http://["])
def test_broken_notes_are_no_origin(folder, junk):
    names = [".hfd/repo_metadata.json", ".hfd/last_download_command", "huggingface-metadata.txt", ".git/config"]
    names += [".cache/huggingface/download/config.json.metadata", f".fetchsafe/records/{'a' * 40}.json"]
    assert fetchsafe.verify(write_files(folder, FILES | dict.fromkeys(names, junk))).status == "unchecked"
