"""Pure functions of tensors and explicit parameters. Nothing here holds state."""
