"""The standard Hugging Face cache."""
