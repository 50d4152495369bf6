import json

import pytest

from tests.stateful import steps, walk
from tests.stateful.disk import cached
from tests.stateful.oracle import Violation
from tests.stateful.programs import Programs, Result
from tests.stateful.repos import COMMITS, FIRST_HEAD, SINGLE
from tests.stateful.world import World

ALPHA = COMMITS["acme/alpha"][FIRST_HEAD]
BETA = COMMITS["acme/beta"][FIRST_HEAD]
GAMMA = COMMITS["other/gamma"][FIRST_HEAD]
WEIGHTS = f"a/{SINGLE}"
GET = ["get", ALPHA.repo, "--local-dir", "a"]


@pytest.fixture(scope="module")
def programs():
    with Programs() as started:
        yield started


# Seed 335 has repair set aside weights that an earlier repo's record had selected.
@pytest.mark.parametrize("seed", [*range(14), 335])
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

    def __call__(self, words, code=0, do=lambda root: None, commit=ALPHA, place="a", **report):
        """The violations, each as "kind: rule"."""
        status = ("verified", "damaged", "error", "unchecked")[code]
        target = {"path": place, "repo": commit.repo, "commits": [commit.sha], "files": 1, "status": status}
        fields = {"status": status, "targets": [target], "repo": commit.repo, "commit": commit.sha, "files": []}

        def fetchsafe(*_):
            do(self.world.root)
            return Result(code, json.dumps(fields | report), "")

        self._monkeypatch.setattr(self.world.programs, "fetchsafe", fetchsafe)
        self.world.violations.clear()
        self.world.fetchsafe(words)
        return [f"{violation.kind}: {violation.rule}" for violation, _ in self.world.violations]


@pytest.fixture
def pretend(programs, monkeypatch):
    return Pretence(programs, monkeypatch)


def overwrite(root):
    (root / WEIGHTS).write_bytes(ALPHA.files[SINGLE])


def set_aside(root):
    (root / "a/.fetchsafe/aside/1").mkdir(parents=True)
    (root / WEIGHTS).rename(root / "a/.fetchsafe/aside/1" / SINGLE)
    overwrite(root)


def empty_aside(root):
    (root / "a/.fetchsafe/aside/1" / SINGLE).unlink()


@pytest.mark.parametrize("seed", range(3))
def test_the_oracle_notices_a_lost_fine_tune(pretend, seed):
    steps.edit(pretend.world, WEIGHTS, "in place", seed)
    assert pretend(GET, do=overwrite) == ["files destroyed: get: a file that may be the user's work is gone"]


def test_the_oracle_notices_a_lost_file_of_another_repo(pretend):
    steps.mix(pretend.world, WEIGHTS, BETA.repo, 0)
    assert pretend(GET, do=overwrite) == ["files destroyed: get: a whole file of another repo is gone"]


@pytest.mark.parametrize("how", ["cut", "emptied", "holed", "zeroed", "a pointer", "a web page"])
def test_the_oracle_lets_no_ones_work_go(pretend, how):
    steps.damage(pretend.world, WEIGHTS, how)
    assert pretend(["verify", "a"]) == ["false successes: verify: a file is wrong"]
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
    steps.copy(pretend.world, GAMMA.repo, None, "tree/b", "hfd")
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
