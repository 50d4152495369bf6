"""`fetchsafe serve`: a Hub over the cache, which can pull what it lacks. It needs the extra `serve`."""
