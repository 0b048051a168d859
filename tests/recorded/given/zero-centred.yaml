model:
  num_layers: 2
  layernorm_zero_centered_gamma: True  # A comment.
