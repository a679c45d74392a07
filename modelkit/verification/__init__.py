"""Comparing runs of a model, and finding where they part."""
