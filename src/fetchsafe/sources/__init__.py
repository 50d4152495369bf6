"""The Hub and its mirrors."""
