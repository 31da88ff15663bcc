"""transformers' model classes, run over packed tokens with an adapter per span."""
