"""Users' own checks on their adapters: the logic of `raylora check` and `raylora verify`."""
