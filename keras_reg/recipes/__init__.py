"""Named sets of strengths: how they are applied to a model, and how they are searched."""
