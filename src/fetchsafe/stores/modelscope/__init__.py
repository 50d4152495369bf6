"""ModelScope's cache, in both of its layouts."""
