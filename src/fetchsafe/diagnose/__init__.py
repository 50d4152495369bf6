"""`explain`: reading a log, the errors that we know, and finding the model that failed."""
