"""The second step of a check: what a scan should hold, and how that is known."""
