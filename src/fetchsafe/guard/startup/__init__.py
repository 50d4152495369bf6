"""What `run` puts on a program's PYTHONPATH. It uses only the standard library of Python 3.8 and later."""
