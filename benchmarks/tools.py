"""The command line of each tool."""

import shutil
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.measure import Argv, RunFailed, program
from benchmarks.model import Bench, Contender
from benchmarks.servers.base import Server
from benchmarks.source import REPO_ID, Source

TOOLS = ("fetchsafe", "hf", "aria2c", "floor", "sha256", "drain")

HF_WITH_VERIFY = "hf + cache verify"
HFD = "aria2c as in hfd"
ARIA2C = "aria2c at its best"
ARIA2C_WITH_CHECKSUMS = "aria2c with checksums"
SHA256 = "sha256 alone"
FLOOR = "floor (a bare script)"


def script(name: str) -> str:
    """Prefers the one that is installed beside this Python."""
    return shutil.which(name, path=sysconfig.get_path("scripts")) or name


def fetchsafe_get(folder: Path, *arguments: str) -> Argv:
    return [script("fetchsafe"), "get", REPO_ID, *arguments, "--local-dir", folder, "--quiet"]


def hf_download(folder: Path) -> Argv:
    return [script("hf"), "download", REPO_ID, "--local-dir", folder, "--quiet"]


def hf_verify(folder: Path) -> Argv:
    return [script("hf"), "cache", "verify", REPO_ID, "--local-dir", folder, "--fail-on-missing-files"]


def bare_sha256(digests: dict[Path, str], label: str = SHA256) -> Contender:
    def check(stdout: str) -> None:
        if stdout.split() != list(digests.values()):
            raise RunFailed("the digests are wrong")

    return Contender(label, [[*program("sha256"), *digests]], check=check)


@dataclass(frozen=True)
class Downloads:
    """Contenders that each fetch a source from a server into an empty folder."""

    bench: Bench
    source: Source
    server: Server

    def fetchsafe(self, *flags: str, label: str = "fetchsafe", only: list[str] | None = None) -> Contender:
        folder = self.bench.output_folder()
        return self._contender(label, folder, [fetchsafe_get(folder, *(only or ()), *flags)], only)

    def hf(self) -> Contender:
        folder = self.bench.output_folder()
        return self._contender("hf", folder, [hf_download(folder)])

    def hf_with_verify(self) -> Contender:
        folder = self.bench.output_folder()
        return self._contender(HF_WITH_VERIFY, folder, [hf_download(folder), hf_verify(folder)])

    def aria2c(self, label: str, flags: str, *, checksums: bool = False) -> Contender:
        """It is handed its URLs, so unlike the others it pays nothing for the listing."""
        folder = self.bench.output_folder()
        lines = []
        for name in self.source.files:
            lines += [self.server.file_url(name), f" out={name}"]
            if checksums:
                lines.append(f" checksum=sha-256={self.source.repo.blob(name).sha256}")
        urls = folder.with_name("urls.txt")
        urls.write_text("\n".join(lines) + "\n", encoding="utf-8")
        common = ["--no-conf", "--console-log-level=error", "--file-allocation=none", "-c"]
        places = [f"--ca-certificate={self.server.ca_file}", f"--dir={folder}", f"--input-file={urls}"]
        return self._contender(label, folder, [["aria2c", *flags.split(), *common, *places]])

    def everyone(self) -> list[Contender]:
        best = "-x16 -s16 -j16 -k1M"
        return [
            self.fetchsafe(),
            self.hf(),
            self.aria2c(HFD, "-x4 -s4 -j5 -k1M"),
            self.aria2c(ARIA2C, best),
            self.aria2c(ARIA2C_WITH_CHECKSUMS, best, checksums=True),
        ]

    def bulk_floor(self) -> Contender:
        folder = self.bench.output_folder()
        return self._floor(folder, [*program("floor_bulk"), folder, *map(self.server.file_url, self.source.files)])

    def small_floor(self) -> Contender:
        folder = self.bench.output_folder()
        names = folder.with_name("names.txt")
        names.write_text("\n".join(self.source.files), encoding="utf-8")
        return self._floor(
            folder, [*program("floor_small", with_packages=True), folder, self.server.file_url(""), names]
        )

    def _floor(self, folder: Path, command: Argv) -> Contender:
        def check(stdout: str) -> None:
            self.source.check_copy(folder)
            if stdout.split() != [self.source.repo.blob(name).sha256 for name in self.source.files]:
                raise RunFailed("the digests are wrong")

        return Contender(FLOOR, [command], self.server, check=check, output=folder)

    def drain(self) -> Contender:
        def check(stdout: str) -> None:
            if int(stdout) != sum(path.stat().st_size for path in self.source.files.values()):
                raise RunFailed("not every byte arrived")

        urls = map(self.server.file_url, self.source.files)
        return Contender("drain (keeps nothing)", [[*program("drain"), *urls]], self.server, check=check)

    def _contender(
        self, label: str, folder: Path, commands: Sequence[Argv], only: list[str] | None = None
    ) -> Contender:
        return Contender(
            label, commands, self.server, check=lambda _: self.source.check_copy(folder, only), output=folder
        )


def rerun(download: Contender) -> Contender:
    return replace(download, prepare=download.commands, output=None)


def afterwards(download: Contender, command: Argv) -> Contender:
    """Times a command on what a download left."""
    return replace(rerun(download), commands=[command])
