"""Which certificate authorities to trust."""

import os
import ssl
import sys

from fetchsafe.core.faults import Fault

_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def tls_context() -> ssl.SSLContext:
    named = [*[name for name in _VARIABLES if os.environ.get(name)][:1], *filter(os.environ.get, ["SSL_CERT_DIR"])]
    if not named and sys.platform in ("darwin", "win32"):
        import truststore

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for variable in named:
        path = os.environ[variable]
        try:
            if variable == "SSL_CERT_DIR" or os.path.isdir(path):
                context.load_verify_locations(capath=path)
            else:
                context.load_verify_locations(path)
        except OSError as error:
            detail = f"{variable} names no usable certificates: {error.strerror}"
            raise Fault("certificate", detail, hint="point it at a PEM file, or unset it", final=True) from None
    if not named:
        context.set_default_verify_paths()
        if not context.cert_store_stats()["x509"]:
            import certifi  # a bare container has no store of its own

            context.load_verify_locations(certifi.where())
    return context
