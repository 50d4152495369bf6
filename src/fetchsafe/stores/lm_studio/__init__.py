"""LM Studio's models, which are a plain tree of `publisher/repo/file`."""
