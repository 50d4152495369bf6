"""What we keep in `.fetchsafe/`."""
