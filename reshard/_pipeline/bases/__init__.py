"""--base: an adapter and the model that it was trained on, joined into one source.

The result is the base under its own names, with other values. So the steps that follow treat it
as they would treat the base alone.
"""
