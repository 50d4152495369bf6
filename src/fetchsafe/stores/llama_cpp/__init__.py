"""llama.cpp's cache as it was until March 2026: one flat folder of `org_repo_file`, with a manifest for each model."""
