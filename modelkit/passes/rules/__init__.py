"""Rules: patterns of nodes, and what replaces them."""
