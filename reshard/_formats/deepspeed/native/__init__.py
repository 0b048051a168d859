"""Writing the files that DeepSpeed saves itself."""
