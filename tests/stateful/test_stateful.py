import json
import os
import shutil

import pytest

from tests.stateful import apps, steps, walk
from tests.stateful.disk import cached
from tests.stateful.oracle import Violation
from tests.stateful.programs import Programs, Result
from tests.stateful.repos import COMMITS, CONFIG, FIRST_HEAD, GGUF_REPO, QUANTS, SINGLE, etag
from tests.stateful.world import World

pytestmark = pytest.mark.slow

ALPHA = COMMITS["acme/alpha"][FIRST_HEAD]
BETA = COMMITS["acme/beta"][FIRST_HEAD]
GAMMA = COMMITS["other/gamma"][FIRST_HEAD]
WEIGHTS = f"a/{SINGLE}"
GET = ["get", ALPHA.repo, "--local-dir", "a"]
REPAIR = ["repair", "a", "--repo", ALPHA.repo]
UNDO = ["repair", "--undo", "a"]
BATCH = "a/.fetchsafe/aside/.cache/huggingface/1"
QUANT = next(iter(QUANTS))


@pytest.fixture(scope="module")
def programs():
    with Programs() as started:
        yield started


@pytest.mark.parametrize("seed", range(14))
def test_random_steps_break_no_invariant(programs, seed):
    tally = walk.run(programs, seed)
    if tally.cases:
        pytest.fail(
            f"{tally.cases[0].title}\n{tally.cases[0].account}\nto shrink it: python -m tests.stateful --run {seed}"
        )
    assert tally.exits["0"], "a product that always fails would break no invariant"


class Pretence:
    """A world whose fetchsafe does and says what the test tells it to. The folder `a` is a bare copy of alpha."""

    def __init__(self, programs, monkeypatch):
        self.world = World(programs)
        self._monkeypatch = monkeypatch
        steps.copy(self.world, ALPHA.repo, None, "a")

    def __call__(
        self, words, code=0, do=lambda root: None, commit=ALPHA, place="a", requests=(), being_written=None, **report
    ):
        """The violations, each as "kind: rule"."""
        status = ("verified", "damaged", "error", "unchecked")[code]
        target = {"path": place, "repo": commit.repo, "commits": [commit.sha], "files": 1, "status": status}
        fields = {"status": status, "targets": [target], "repo": commit.repo, "commit": commit.sha, "files": []}
        fields["findings"] = []

        def fetchsafe(*_):
            do(self.world.root)
            return Result(code, json.dumps(fields | report), "", requests)

        self._monkeypatch.setattr(self.world.programs, "fetchsafe", fetchsafe)
        self.world.violations.clear()
        self.world.fetchsafe(words, being_written=being_written)
        return [f"{violation.kind}: {violation.rule}" for violation, _ in self.world.violations]


@pytest.fixture
def pretend(programs, monkeypatch):
    return Pretence(programs, monkeypatch)


def overwrite(root):
    (root / WEIGHTS).write_bytes(ALPHA.files[SINGLE])


def set_aside(root):
    (root / BATCH).mkdir(parents=True)
    (root / WEIGHTS).rename(root / BATCH / SINGLE)
    overwrite(root)


def empty_aside(root):
    (root / BATCH / SINGLE).unlink()


def put_back(root):
    (root / BATCH / SINGLE).replace(root / WEIGHTS)


def keep_stretch(start, end):
    def do(root):
        old = (root / WEIGHTS).read_bytes()
        stretches = {"length": len(old), "zeros": [], "data": [[start, end]]}
        note = {"new_digest": f"sha256:{etag(SINGLE, ALPHA.files[SINGLE])}", "stretches": stretches}
        (root / f"{BATCH}.undo").mkdir(parents=True)
        (root / f"{BATCH}.undo/1").write_bytes(json.dumps(note).encode() + b"\n" + old[start:end])
        overwrite(root)

    return do


@pytest.mark.parametrize("tuning", steps.TUNINGS)
def test_the_oracle_notices_a_lost_fine_tune(pretend, tuning):
    steps.edit(pretend.world, WEIGHTS, "in place", 1, tuning)
    assert pretend(GET, do=overwrite) == ["files destroyed: get: a file that may be the user's work is gone"]


def test_the_oracle_notices_a_lost_link_to_a_fine_tune(pretend):
    def replace_link(root):
        (root / WEIGHTS).unlink()
        overwrite(root)

    steps.edit(pretend.world, WEIGHTS, "by symlink", 1)
    assert pretend(GET, do=replace_link) == ["files destroyed: get: a link to the user's file is gone"]


@pytest.mark.parametrize("is_enough", [True, False])
def test_the_oracle_counts_stretches_only_if_they_make_the_old_file(pretend, is_enough):
    steps.edit(pretend.world, WEIGHTS, "in place", 1, "a few numbers")
    end = len(ALPHA.files[SINGLE])
    loss = ["files destroyed: repair: a file that may be the user's work is gone"]
    assert pretend(REPAIR, do=keep_stretch(end - (64 if is_enough else 60), end)) == ([] if is_enough else loss)
    if is_enough:
        assert pretend(REPAIR, do=lambda root: (root / f"{BATCH}.undo/1").unlink()) == loss


@pytest.mark.parametrize("tuning", ["whole", "last layers"])
@pytest.mark.parametrize("words", [REPAIR, [*REPAIR, "--yes"], [*REPAIR, "--replace-changed"], GET], ids=" ".join)
def test_the_oracle_lets_a_fine_tune_be_moved_only_with_leave(pretend, tuning, words):
    steps.edit(pretend.world, WEIGHTS, "in place", 1, tuning)
    has_leave = words is GET or "--replace-changed" in words
    moved = ["work displaced: repair: the user's weights are no longer in place"]
    assert pretend(words, do=set_aside) == ([] if has_leave else moved)


@pytest.mark.parametrize("how", ["cut", "holed", "flipped", "lengthened"])
def test_the_oracle_lets_damage_be_mended_if_it_is_kept(pretend, how):
    steps.damage(pretend.world, WEIGHTS, how)
    assert pretend(REPAIR, do=set_aside) == []
    assert [each.partition(":")[0] for each in pretend(REPAIR, do=empty_aside)] == ["files destroyed"]


def test_the_oracle_notices_a_repair_that_needed_a_second_run(pretend):
    steps.damage(pretend.world, WEIGHTS, "cut")
    assert pretend(REPAIR, code=1) == []
    assert pretend(REPAIR, do=set_aside) == ["damage left: repair: a second run found more to do"]


def test_the_oracle_notices_a_file_replaced_under_its_writer(pretend):
    steps.damage(pretend.world, WEIGHTS, "cut")
    assert pretend(REPAIR, do=set_aside, being_written=WEIGHTS) == [
        "work displaced: repair: a file that a program is writing was replaced"
    ]


def test_the_oracle_notices_a_reverted_edit(pretend):
    def revert(root):
        (root / "a" / CONFIG).rename(root / "a/my-config")
        (root / "a" / CONFIG).write_bytes(ALPHA.files[CONFIG])

    steps.edit(pretend.world, f"a/{CONFIG}", "in place", 1)
    assert pretend(REPAIR, do=revert) == ["work displaced: repair: the user's edit is no longer in place"]


def test_the_oracle_notices_a_shard_added_to_a_fine_tune(pretend):
    shard = f"tree/b/{GAMMA.weights[1]}"
    steps.copy(pretend.world, GAMMA.repo, None, "tree/b", "git")
    steps.train(pretend.world, "tree/b", (0, None), "whole", 1)
    steps.delete(pretend.world, shard, blob=False)
    add = {"do": lambda root: (root / shard).write_bytes(GAMMA.files[GAMMA.weights[1]]), "place": "tree/b"}
    assert pretend(["repair", "tree/b"], code=1, commit=GAMMA, **add) == [
        "work displaced: repair: the repo's weights were put beside a fine-tune"
    ]


def test_the_oracle_notices_an_undo_that_brings_nothing_back(pretend):
    steps.edit(pretend.world, WEIGHTS, "in place", 1)
    assert pretend(GET, do=set_aside) == []
    assert pretend(UNDO) == ["failed undos: repair --undo: a file is not as it was"]
    assert pretend(UNDO, do=put_back) == []


@pytest.mark.parametrize("tool", ["hfd", "git"])
def test_the_oracle_wants_a_flip_mended_and_a_fine_tune_left(pretend, tool):
    steps.copy(pretend.world, ALPHA.repo, None, "a", tool)
    steps.damage(pretend.world, WEIGHTS, "flipped")
    assert pretend(["repair", "a"], code=3) == ["damage left: repair: plain damage was not mended"]
    steps.edit(pretend.world, WEIGHTS, "in place", 1)
    assert pretend(["repair", "a"], code=3) == []
    assert pretend(["repair", "a", "--replace-changed"], code=3) == ["damage left: repair: plain damage was not mended"]
    finding = {"folder": "a", "path": SINGLE, "severity": "damage"}
    assert pretend(["verify", "a"], code=1, findings=[finding]) == [
        "false alarms: verify: a fine-tune is called damaged"
    ]


@pytest.mark.parametrize("repo", [ALPHA.repo, "customer/secret"])
def test_the_oracle_notices_a_name_sent_without_leave(pretend, repo):
    requests = [f"/api/models/{repo}/revision/main"]
    leak = ["names sent: verify: a guessed name reached the Hub without --guess"]
    assert pretend(["verify", "a"], code=3, requests=requests) == leak
    assert pretend(["verify", "a", "--guess"], code=3, requests=requests) == []
    steps.copy(pretend.world, ALPHA.repo, None, "a", "git")
    assert pretend(["verify", "a"], code=3, requests=requests) == ([] if repo == ALPHA.repo else leak)


@pytest.mark.parametrize("app", apps.APPS)
def test_the_oracle_judges_other_apps_stores(pretend, app):
    steps.install(pretend.world, app, QUANT)
    if not pretend.world.disk.content(app):
        pytest.skip("Ollama cannot name a registry's port here")
    said = {"commit": COMMITS[GGUF_REPO][0], "place": app}
    assert pretend(["audit", "--all"], **said) == []
    assert pretend(["audit", "--all"], code=1, **said) == ["false alarms: audit: a healthy copy is called damaged"]
    [name] = (name for name, data in apps.files_of(app, QUANT).items() if data == QUANTS[QUANT])
    steps.damage(pretend.world, f"{app}/{name}", "flipped")
    assert pretend(["audit", "--all"], **said) == ["false successes: audit: a file is wrong"]
    assert pretend(["repair", app], code=1, **said) == ["damage left: repair: plain damage was not mended"]


def test_the_oracle_notices_an_orphan_that_another_app_links_to(pretend):
    steps.install(pretend.world, apps.OLLAMA, QUANT)
    if not pretend.world.disk.content(apps.OLLAMA):
        pytest.skip("Ollama cannot name a registry's port here")
    steps.install(pretend.world, apps.LM_STUDIO, QUANT, linked=True)
    steps.unlist(pretend.world, QUANT)
    blob = f"{apps.OLLAMA}/{apps.blob_name(QUANTS[QUANT])}"
    assert pretend(["clean", apps.OLLAMA, "--orphans", "--yes"], do=lambda root: (root / blob).unlink()) == [
        "stray writes: clean: it changed a file that is no leftover"
    ]


@pytest.mark.parametrize(
    ("why", "rule"),
    [
        ("old", None),
        ("current", "bad cleaning: clean: a model's last weights are gone"),
        ("locked", "stray writes: clean: it changed a file that is no leftover"),
        ("edited", "files destroyed: clean: a file that may be the user's work is gone"),
        ("pinned", "bad cleaning: clean: a snapshot that was fetched by its commit is gone"),
    ],
)
def test_the_oracle_lets_only_an_old_revision_go(programs, monkeypatch, why, rule):
    pretend, place = Pretence(programs, monkeypatch), cached(ALPHA.repo)
    world, old = pretend.world, f"{place}/snapshots/{ALPHA.sha}"
    world.fetchsafe(["get", ALPHA.repo, *["--revision", ALPHA.sha] * (why == "pinned")])
    world.fetchsafe(["lock", ALPHA.repo])
    if why != "current":
        steps.renew(world, ALPHA.repo)
    if why == "edited":
        steps.edit(world, f"{old}/{SINGLE}", "in place", 1)

    def remove(root):
        (root / old / SINGLE).resolve().unlink()
        shutil.rmtree(root / old)

    lock = ["--lock", "fetchsafe.lock"] * (why == "locked")
    found = pretend(["clean", "--old-revisions", "--yes", *lock], do=remove)
    assert rule in found if rule else found == []


@pytest.mark.parametrize("flags", [[], ["--hard-links"]])
@pytest.mark.parametrize("is_tuned", [False, True])
def test_the_oracle_allows_a_hard_link_only_on_request_and_to_the_same_bytes(pretend, flags, is_tuned):
    def link(root):
        (root / WEIGHTS).unlink()
        os.link(root / "tree/b" / SINGLE, root / WEIGHTS)

    steps.copy(pretend.world, ALPHA.repo, None, "tree/b")
    if is_tuned:
        steps.edit(pretend.world, WEIGHTS, "in place", 1)
    found = pretend(["clean", "a", "--duplicates", "--yes", *flags], do=link)
    assert ("stray writes: clean: it changed a file that is no leftover" in found) == (is_tuned or not flags)


def test_the_oracle_wants_an_updated_model_at_the_head_of_its_branch(pretend):
    steps.publish(pretend.world, ALPHA.repo)
    models = [{"path": "a", "repo": ALPHA.repo, "revision": "main", "state": "updated"}]
    assert pretend(["update", "a"], models=models) == ["false successes: update: a file is wrong"]
    new = pretend.world.resolve(ALPHA.repo, None).files[SINGLE]
    assert pretend(["update", "a"], do=lambda root: (root / WEIGHTS).write_bytes(new), models=models) == []


def test_the_oracle_wants_a_named_model_whole(pretend):
    steps.add(pretend.world, "a", "my-adapter.safetensors", 1)
    steps.damage(pretend.world, "a/my-adapter.safetensors", "cut")
    assert pretend(["verify", "a"]) == ["false successes: verify: a broken file is there"]
    steps.delete(pretend.world, "a/my-adapter.safetensors", blob=False)
    steps.delete(pretend.world, WEIGHTS, blob=False)
    assert pretend(["verify", "a"]) == ["false successes: verify: a model that was named has no weights"]


def test_the_oracle_notices_a_cache_without_its_links(pretend):
    place = cached(ALPHA.repo)
    steps.abandon(pretend.world, "llama.cpp", ALPHA.repo, None, ["*"])
    steps.lose_links(pretend.world, place)
    assert pretend(["audit"], place=place) == ["false successes: audit: a ref has blobs and no snapshot"]


def test_the_oracle_notices_a_lost_file_of_another_repo(pretend):
    steps.mix(pretend.world, WEIGHTS, BETA.repo, 0)
    assert pretend(GET, do=overwrite) == ["files destroyed: get: a whole file of another repo is gone"]


@pytest.mark.parametrize("how", ["emptied", "a pointer", "a web page"])
def test_the_oracle_lets_a_file_that_holds_nothing_go(pretend, how):
    steps.damage(pretend.world, WEIGHTS, how)
    assert "false successes: verify: a file is wrong" in pretend(["verify", "a"])
    assert pretend(GET, do=overwrite) == []


def test_the_oracle_lets_another_commit_of_the_repo_go(pretend):
    steps.mix(pretend.world, WEIGHTS, ALPHA.repo, 2)
    assert pretend(GET) == ["false successes: get: a file is wrong"]
    assert pretend(GET, do=overwrite) == []


@pytest.mark.parametrize("flags", [[], ["--set-aside"]])
def test_the_oracle_lets_set_aside_files_go_only_with_leave(pretend, flags):
    steps.edit(pretend.world, WEIGHTS, "by rename", 1)
    assert pretend(GET, do=set_aside) == []
    loss = [] if flags else ["files destroyed: clean: a file that may be the user's work is gone"]
    assert pretend(["clean", "a", "--yes", *flags], do=empty_aside) == loss


def test_the_oracle_notices_an_absent_shard(pretend):
    steps.copy(pretend.world, GAMMA.repo, None, "tree/b")
    assert pretend(["verify", "tree/b"], commit=GAMMA, place="tree/b") == []
    steps.delete(pretend.world, f"tree/b/{GAMMA.weights[0]}", blob=False)
    assert pretend(["verify", "tree/b"], commit=GAMMA, place="tree/b") == ["false successes: verify: a shard is absent"]


def test_the_oracle_lets_only_audit_miss_swapped_links(pretend):
    place = cached(GAMMA.repo)
    steps.abandon(pretend.world, "llama.cpp", GAMMA.repo, None, ["*"])
    steps.swap(pretend.world, *(f"{place}/snapshots/{GAMMA.sha}/{name}" for name in GAMMA.weights))
    assert pretend(["audit"], commit=GAMMA, place=place) == []
    assert pretend(["verify", GAMMA.repo], commit=GAMMA, place=place) == ["false successes: verify: a file is wrong"]


def test_the_oracle_notices_false_alarms(pretend):
    assert pretend(["verify", "a"], code=1) == ["false alarms: verify: a healthy copy is called damaged"]
    wrong = ["verify", "a", "--repo", BETA.repo]
    assert pretend(wrong, code=3) == []
    assert pretend(wrong, code=2) == ["false alarms: verify: a wrong --repo does not exit 3"]
    steps.damage(pretend.world, WEIGHTS, "cut")
    assert pretend(["verify", "a"], code=1) == []


def test_the_oracle_notices_writes_invented_ids_and_internal_errors(pretend):
    verify = ["verify", "a"]
    assert pretend(verify, do=lambda root: (root / "a/.fetchsafe").mkdir()) == [
        "stray writes: verify: it was only to look, and wrote"
    ]
    assert pretend(verify, code=3, hint="fetchsafe verify a --repo ORG/a") == [
        "bad hints: verify: its hint invents a repo id"
    ]
    assert pretend(verify, code=3, error={"kind": "internal", "message": "?"}) == ["crashes: verify: an internal error"]


def test_shrinking_keeps_only_the_steps_that_matter(pretend, programs):
    pretend(["verify", "a"])  # from now on, every command says that `a` is a verified copy of alpha
    needed = [
        (steps.copy, {"repo": ALPHA.repo, "revision": None, "folder": "a"}),
        (steps.damage, {"path": WEIGHTS, "how": "cut"}),
        (steps.fetchsafe, {"words": ["verify", "a"]}),
    ]
    padded = [step for each in needed for step in ((steps.publish, {"repo": BETA.repo}), each)]
    case = walk.Case(0, Violation("false successes", "verify: a file is wrong", ""), padded, [], "")
    assert walk.shrink(programs, case).steps == needed
