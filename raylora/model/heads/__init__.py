"""What each task makes of the backbone's token states."""
