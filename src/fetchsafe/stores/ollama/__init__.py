"""Ollama's models: a manifest for each name, and blobs named by their SHA-256."""
