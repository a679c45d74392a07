"""Our own rules of inference, by family. Importing a family registers its rules."""

from modelkit.infer.rules import elementwise, gaps, layout, parts, products, sources, windows

__all__ = ["elementwise", "gaps", "layout", "parts", "products", "sources", "windows"]
