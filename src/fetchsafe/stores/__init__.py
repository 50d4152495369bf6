"""The places that hold models, one module or package for each kind, and the state that we keep beside them."""
