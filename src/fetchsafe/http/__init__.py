"""HTTP connections, proxies and TLS. It knows nothing of repos."""
