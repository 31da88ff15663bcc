"""Adapters: where they come from, what their files mean, and where their weights live."""
