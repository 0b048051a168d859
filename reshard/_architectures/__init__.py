"""What transformers knows about the weights of each of its models, as a generated table."""
