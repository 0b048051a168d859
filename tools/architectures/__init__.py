"""The generator of the table of transformers' architectures.

Which weights a model has, and of which shapes, is decided by the `__init__` of its classes. The
generator follows that code without running it and without a config: where the code branches on a
setting, it follows both ways and keeps the condition. So an entry holds for every config.
"""
