"""Choosing new nodes for a model: the driver, the rules of users, and the simplifier."""
