"""From a command's options to one goal, and the steps that reach it."""
