"""One private certificate authority for all the hubs of a process."""

import atexit
import shutil
import ssl
import tempfile
from functools import cache
from pathlib import Path

import trustme


@cache
def _authority() -> trustme.CA:
    return trustme.CA()


@cache
def certificate() -> trustme.LeafCert:
    return _authority().issue_cert("127.0.0.1", "localhost")


@cache
def ca_file() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="mock-hub-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = folder / "ca.pem"
    path.write_bytes(_authority().cert_pem.bytes())
    return path


@cache
def server_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate().configure_cert(context)
    return context
