"""The public functions, and the pipeline of edits that they share."""
