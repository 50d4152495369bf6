"""The one download path: run the scheduler against the sources, and publish what verifies."""
