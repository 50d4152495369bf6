"""Workloads that move no file: `verify`, `audit`, `list` and `--help`."""

from pathlib import Path

from benchmarks.hf_cache import add_cached_repo
from benchmarks.measure import RunFailed
from benchmarks.model import Bench, Contender, Medians, Target, Workload, linear_growth, peak_memory, time_against
from benchmarks.source import KIB, MIB
from benchmarks.tools import SHA256, afterwards, bare_sha256, hf_verify, script
from benchmarks.workloads.downloading import START_UP, serve, weights

_SHA256_START_UP = "sha256 start-up"
_TENFOLD = "fetchsafe on ten times that"


def _verify(bench: Bench) -> list[Contender]:
    source = weights(bench, 4, 256 * MIB)
    tiny = source.add_weights(1, KIB, stem="tiny")
    downloads = serve(bench, source)
    digests = {path: source.repo.blob(name).sha256 for name, path in source.files.items()}

    def verifying(download: Contender) -> Contender:
        assert download.output
        if download.tool == "hf":
            return afterwards(download, hf_verify(download.output))
        return afterwards(download, [script("fetchsafe"), "verify", download.output])

    return [
        verifying(downloads.fetchsafe()),
        verifying(downloads.hf()),
        bare_sha256(digests),
        verifying(downloads.fetchsafe(label=START_UP, only=tiny)),
        bare_sha256({path: digests[path] for path in digests if path.name in tiny}, _SHA256_START_UP),
    ]


def _hashing_overhead(medians: Medians) -> float:
    ours = medians["fetchsafe"].wall - medians[START_UP].wall
    return ours / (medians[SHA256].wall - medians[_SHA256_START_UP].wall)


def _auditing(cache: Path, *flags: str, label: str = "fetchsafe") -> Contender:
    return Contender(label, [[script("fetchsafe"), "audit", *flags, "--offline", "--cache-dir", cache]])


def _audit(bench: Bench) -> list[Contender]:
    cache = bench.output_folder()
    blobs = []
    for number in range(4):
        blobs += add_cached_repo(cache, f"repo-{number}", weights=4, weight_size=bench.size(256 * MIB))
    return [_auditing(cache), bare_sha256({blob: blob.name for blob in blobs})]


def _shards(bench: Bench) -> list[Contender]:
    cache = bench.output_folder()
    blobs = add_cached_repo(cache, "shards", weights=32, weight_size=bench.size(256 * MIB))
    verifying = Contender("fetchsafe", [[script("fetchsafe"), "verify", cache, "--offline"]])
    return [verifying, bare_sha256({blob: blob.name for blob in blobs})]


def _audit_quick(bench: Bench) -> list[Contender]:
    contenders = []
    for label, repos in (("fetchsafe", bench.count(200)), (_TENFOLD, 10 * bench.count(200))):
        cache = bench.output_folder()
        for number in range(repos):
            add_cached_repo(cache, f"repo-{number}", weights=50, weight_size=4 * KIB, configs=50)
        contenders.append(_auditing(cache, "--quick", label=label))
    return contenders


def _list(bench: Bench) -> list[Contender]:
    cache, count = bench.output_folder(), bench.count(300)
    for number in range(count):
        add_cached_repo(cache, f"repo-{number}", weights=4, weight_size=4 * KIB, configs=6)

    def check(stdout: str) -> None:
        if stdout.count("bench/repo-") != count:
            raise RunFailed(f"it did not list {count} models")

    return [
        Contender("fetchsafe", [[script("fetchsafe"), "list", "--cache-dir", cache]], check=check),
        Contender("hf", [[script("hf"), "cache", "ls", "--cache-dir", cache]], check=check),
    ]


def _help(bench: Bench) -> list[Contender]:
    return [Contender(tool, [[script(tool), "--help"]]) for tool in ("fetchsafe", "hf")]


def _seconds(must: float) -> Target:
    return Target("time", lambda medians: medians["fetchsafe"].wall, must=must, unit=" s")


WORKLOADS = [
    Workload(
        "verify",
        "verify of 1 GiB",
        _verify,
        [time_against("hf", must=0.55), Target(f"time against {SHA256}, start-up aside", _hashing_overhead, aim=1.1)],
        headline=["fetchsafe", "hf"],
    ),
    Workload("shards", "verify of 32 shards of 256 MiB", _shards, [time_against(SHA256, must=1.2), peak_memory(150)]),
    Workload(
        "shards-without-sha",
        "verify of 32 shards of 256 MiB, without SHA instructions",
        _shards,
        [time_against(SHA256, must=0.45), peak_memory(150)],
        without_sha=True,
    ),
    Workload("audit", "audit of 4 GiB", _audit, [time_against(SHA256, must=1.25)]),
    Workload(
        "audit-quick",
        "audit --quick of 200 repos and 20,000 files",
        _audit_quick,
        [_seconds(5), linear_growth("fetchsafe", _TENFOLD), peak_memory(400, _TENFOLD)],
    ),
    Workload("list", "list of 300 models of 10 files", _list, [_seconds(1)]),
    Workload("help", "--help", _help, [_seconds(0.2)]),
]
