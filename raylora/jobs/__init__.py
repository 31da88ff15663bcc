"""`raylora run` without its flags: from files to files, finished however often it is stopped."""
