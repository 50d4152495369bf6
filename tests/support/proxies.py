"""Real HTTP and SOCKS5 proxies on loopback."""

import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.process import wait_until


@dataclass
class Proxy:
    url: str
    log_file: Path

    @property
    def env(self):
        """The variables that send all of a client's traffic through here."""
        names = ("ALL_PROXY",) if self.url.startswith("socks") else ("HTTP_PROXY", "HTTPS_PROXY")
        return dict.fromkeys(names, self.url)

    @property
    def log(self):
        return self.log_file.read_text(encoding="utf-8", errors="replace")

    def carried(self, url):
        """Whether a client asked this proxy for the origin of `url`."""
        return re.search(rf"{re.escape(urlsplit(url).netloc)}\b", self.log) is not None


def tinyproxy(folder, credentials=None):
    """Takes CONNECT and absolute-form requests. `credentials` is a user and a password to demand."""
    port = _free_port()
    settings = [f"Port {port}", "Listen 127.0.0.1", "Allow 127.0.0.1", "MaxClients 200", "LogLevel Connect"]
    settings.append(f'LogFile "{folder / "log"}"')
    if credentials:
        settings.append("BasicAuth {} {}".format(*credentials))
    (folder / "config").write_text("\n".join(settings) + "\n", encoding="utf-8")
    return _running(["tinyproxy", "-d", "-c", str(folder / "config")], "http", port, folder, credentials)


def microsocks(folder, credentials=None):
    port = _free_port()
    login = ["-u", credentials[0], "-P", credentials[1]] if credentials else []
    return _running(["microsocks", "-i", "127.0.0.1", "-p", str(port), *login], "socks5", port, folder, credentials)


@contextmanager
def _running(argv, scheme, port, folder, credentials):
    if shutil.which(argv[0]) is None:
        pytest.skip(f"{argv[0]} is not installed")
    login = "{}:{}@".format(*credentials) if credentials else ""
    proxy = Proxy(f"{scheme}://{login}127.0.0.1:{port}", folder / "log")
    with proxy.log_file.open("ab") as log:
        process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        wait_until(lambda: process.poll() is not None or _is_listening(port))
        assert process.poll() is None, proxy.log
        yield proxy
    finally:
        process.kill()
        process.wait()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
