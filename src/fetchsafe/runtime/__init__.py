"""What one running command carries everywhere: its settings, its progress channel and its threads."""
