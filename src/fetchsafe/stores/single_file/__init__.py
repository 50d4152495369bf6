"""A file that is kept under another name than its repo has for it."""
