"""Workloads for `get`."""

from benchmarks.model import Bench, Contender, Medians, Target, Workload, linear_growth, peak_memory, time_against
from benchmarks.servers.shaped import Link, shaped_server
from benchmarks.servers.static import static_server
from benchmarks.source import GIB, KIB, MIB, Source
from benchmarks.tools import ARIA2C, FLOOR, HF_WITH_VERIFY, HFD, Downloads, rerun

START_UP = "fetchsafe start-up"

_ONE_STREAM = "fetchsafe --connections 1"
_ONE_SOURCE = "fetchsafe without the mirror"
_A_TENTH = "fetchsafe on a tenth"
_SHORT_WAIT = "fetchsafe told to wait 1 s"
_LIMITED_SECONDS = 20
_WAIT_SECONDS = 20


def weights(bench: Bench, count: int, size: int, *, sparse: bool = False) -> Source:
    source = Source(bench.source_folder())
    source.add_weights(count, bench.size(size), sparse=sparse)
    return source


def small_files(bench: Bench, count: int) -> Source:
    source = Source(bench.source_folder())
    source.add_small_files(bench.count(count), 8 * KIB)
    return source


def serve(bench: Bench, source: Source, link: Link | None = None) -> Downloads:
    server = shaped_server(source, link) if link else static_server(source, bench.source_folder())
    return Downloads(bench, source, bench.cleanup.enter_context(server))


def _fast_link(bench: Bench) -> list[Contender]:
    downloads = serve(bench, weights(bench, 4, 256 * MIB))
    return [*downloads.everyone(), downloads.hf_with_verify(), downloads.bulk_floor(), downloads.drain()]


def _throttled(bench: Bench) -> list[Contender]:
    return serve(bench, weights(bench, 1, 384 * MIB), Link(connection_rate=4 * MIB)).everyone()


def _stragglers(bench: Bench) -> list[Contender]:
    link = Link(connection_rate=4 * MIB, straggler_rate=4 * MIB / 16)
    return serve(bench, weights(bench, 1, 256 * MIB), link).everyone()


def _small_files(bench: Bench) -> list[Contender]:
    downloads = serve(bench, small_files(bench, 2000), Link(direct=True))
    return [*downloads.everyone(), downloads.small_floor()]


def _rate_limited(bench: Bench) -> list[Contender]:
    """Both runs pause once, so that they differ only in how long."""
    source = small_files(bench, 200)
    return [
        serve(bench, source, Link(direct=True, wait=1 + _WAIT_SECONDS)).fetchsafe(),
        serve(bench, source, Link(direct=True, wait=1)).fetchsafe(label=_SHORT_WAIT),
    ]


def _rerun(bench: Bench) -> list[Contender]:
    downloads = serve(bench, weights(bench, 30, 8 * MIB), Link())
    return [rerun(downloads.fetchsafe()), rerun(downloads.hf())]


def _shared_link(bench: Bench) -> list[Contender]:
    downloads = serve(bench, weights(bench, 1, 32 * MIB), Link(shared_rate=2 * MIB))
    return [
        downloads.fetchsafe(),
        downloads.fetchsafe("--connections", "1", label=_ONE_STREAM),
        downloads.hf(),
        downloads.aria2c("aria2c with one stream", "-x1 -s1 -j1"),
    ]


def _huge_file(bench: Bench) -> list[Contender]:
    return [serve(bench, weights(bench, 1, 20 * GIB, sparse=True)).fetchsafe()]


def _many_files(bench: Bench) -> list[Contender]:
    return [
        serve(bench, small_files(bench, 100_000)).fetchsafe(),
        serve(bench, small_files(bench, 10_000)).fetchsafe(label=_A_TENTH),
    ]


def _mirrors(bench: Bench) -> list[Contender]:
    downloads = serve(bench, weights(bench, 1, 128 * MIB), Link(shared_rate=8 * MIB))
    return [downloads.fetchsafe("--mirror", downloads.server.mirror_url), downloads.fetchsafe(label=_ONE_SOURCE)]


def _limit_rate(bench: Bench) -> list[Contender]:
    # The rate scales with the file, so that the time it should take is always the same.
    rate = bench.size(5 * MIB)
    source = Source(bench.source_folder())
    large = source.add_weights(1, rate * _LIMITED_SECONDS)
    tiny = source.add_weights(1, KIB, stem="tiny")
    downloads = serve(bench, source)
    return [downloads.fetchsafe("--limit-rate", str(rate), only=large), downloads.fetchsafe(label=START_UP, only=tiny)]


def _rate_error(medians: Medians) -> float:
    return 100 * abs(_LIMITED_SECONDS / (medians["fetchsafe"].wall - medians[START_UP].wall) - 1)


def _busy_while_waiting(medians: Medians) -> float:
    return 100 * (medians["fetchsafe"].cpu - medians[_SHORT_WAIT].cpu) / _WAIT_SECONDS


def _cpu_against_floor(medians: Medians) -> float:
    return medians["fetchsafe"].cpu / medians[FLOOR].cpu


def _sent_twice(medians: Medians) -> float:
    return 100 * (medians["fetchsafe"].served - 1)


def _mirror_speed(medians: Medians) -> float:
    return medians[_ONE_SOURCE].wall / medians["fetchsafe"].wall


WORKLOADS = [
    Workload(
        "fast-link",
        "4 × 256 MiB, unthrottled",
        _fast_link,
        [
            time_against(HF_WITH_VERIFY, must=0.45),
            time_against("hf", must=1),
            time_against(FLOOR, must=1.2),
            time_against(ARIA2C, must=1),
            peak_memory(150),
        ],
        headline=["fetchsafe", FLOOR, ARIA2C],
    ),
    Workload(
        "throttled",
        "384 MiB, 4 MiB/s a connection, 40 ms a request",
        _throttled,
        [time_against(HFD, must=0.33), time_against(ARIA2C, must=0.65), peak_memory(150)],
        headline=["fetchsafe", ARIA2C],
    ),
    Workload(
        "stragglers",
        "256 MiB, throttled, every fourth response 16 times slower",
        _stragglers,
        [
            time_against(HFD, must=0.33),
            time_against(ARIA2C, must=0.5),
            Target("bytes sent twice", _sent_twice, must=3, unit="%"),
        ],
        headline=["fetchsafe", ARIA2C],
    ),
    Workload(
        "small-files",
        "2,000 files of 8 KiB, 40 ms a request",
        _small_files,
        [
            time_against("hf", must=0.25),
            time_against(ARIA2C, must=0.65),
            Target(f"CPU time against {FLOOR}", _cpu_against_floor, must=1.4),
        ],
        headline=["fetchsafe", FLOOR, ARIA2C],
    ),
    Workload(
        "rerun",
        "Nothing to do, 30 shards, 40 ms a request",
        _rerun,
        [time_against("hf", must=0.45)],
        headline=["fetchsafe", "hf"],
    ),
    Workload(
        "rate-limited",
        f"200 small files, and a 429 that asks for {1 + _WAIT_SECONDS} s",
        _rate_limited,
        [Target("use of a core while it waits", _busy_while_waiting, must=2, unit="%")],
        headline=["fetchsafe", _SHORT_WAIT],
    ),
    Workload("shared-link", "32 MiB over a shared 2 MiB/s link", _shared_link, [time_against(_ONE_STREAM, must=1)]),
    Workload("huge-file", "One 20 GiB file", _huge_file, [peak_memory(150)], too_big_for_memory=True),
    Workload(
        "many-files",
        "100,000 files of 8 KiB, unthrottled",
        _many_files,
        [linear_growth(_A_TENTH, "fetchsafe"), peak_memory(400)],
    ),
    Workload(
        "mirrors",
        "128 MiB from two sources of 8 MiB/s each",
        _mirrors,
        [Target("speed against one source", _mirror_speed, must=1.7, better="higher")],
    ),
    Workload(
        "limit-rate",
        "100 MiB with --limit-rate at 5 MiB/s",
        _limit_rate,
        [Target("error in the rate, start-up aside", _rate_error, must=5, unit="%")],
    ),
]
