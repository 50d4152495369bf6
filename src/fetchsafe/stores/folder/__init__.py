"""A plain folder of files."""
