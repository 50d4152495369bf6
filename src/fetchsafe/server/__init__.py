"""`fetchsafe serve`: a read-only Hub over the cache. It needs the extra `serve`."""
