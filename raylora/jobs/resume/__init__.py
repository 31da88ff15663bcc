"""What lets a job be run again: its identity, its committed parts and its lock."""
