"""The servers that list repos and send their files: a module for each kind, and what they share."""
