"""Tells what a name means: references to repos, file roles, shards and selections."""
