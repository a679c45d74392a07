"""The graph that is built and edited: typed values that keep their uses, nodes and bodies."""
