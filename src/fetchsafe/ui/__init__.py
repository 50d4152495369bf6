"""Showing events and reports to people."""
