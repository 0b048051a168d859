"""Folders with a `torch.save`, safetensors or Paddle file for each rank, of any trainer."""
