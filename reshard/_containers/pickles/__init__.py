"""Reading and writing pickles without importing or calling anything that they name."""
