"""The servers that the tools download from, each in a process of its own."""
