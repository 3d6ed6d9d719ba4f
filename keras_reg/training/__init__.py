"""The model that `regularize` returns, and its training step."""
