"""Our own rules of inference, by family. Importing a family registers its rules."""

from modelkit.infer.rules import elementwise, layout, parts, products, sources

__all__ = ["elementwise", "layout", "parts", "products", "sources"]
