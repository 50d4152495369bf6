"""The cache, the plain folder, and what we keep in their `.fetchsafe/`."""
