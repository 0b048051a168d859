"""The `checkpoint-N` folders of the Hugging Face Trainer, around the files of a format."""
