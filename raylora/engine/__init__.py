"""The engine: intake, scheduling, stepping and sampling."""
