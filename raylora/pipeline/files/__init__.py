"""Reading a job's input files and writing its output files. Nothing here needs Ray."""
