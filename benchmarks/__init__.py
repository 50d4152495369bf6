"""fetchsafe beside its peers, on loopback. See README.md."""
