"""DeepSpeed's ZeRO checkpoints, and its Universal ones."""
