"""Protects the downloads that huggingface_hub makes for a program: `run` and `install`."""
