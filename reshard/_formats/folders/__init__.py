"""Finding the checkpoints in a folder, the files beside them, and what a job replaces."""
