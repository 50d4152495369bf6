"""The commands: each turns its arguments into a check, a download or both, and returns a report."""
