"""Locations: their syntax, and file operations on any of them."""
