"""Who fetches which bytes, and over how many connections. No I/O and no clock."""
