"""Reads a finished model's graph, and derives others from it. The model is never changed."""
