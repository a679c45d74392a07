"""Models in files: loading, saving and external data."""
