"""Structural checks, one module a format. They read through `read_at` alone and never execute what they read."""
