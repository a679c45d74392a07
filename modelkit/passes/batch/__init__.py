"""Free a batch size that an exporter has fixed."""
