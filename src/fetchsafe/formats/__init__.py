"""Checks the structure of files, one module a format. A check reads through `read_at` and executes nothing."""
