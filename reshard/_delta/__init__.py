"""The disk-delta protocol of miles, slime and SGLang."""
