"""The public signatures. Each imports its work when it is called, to keep `import` quick."""
