"""The byte layouts that several formats share."""
