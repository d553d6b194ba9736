"""Conversion between components and models. Each module has both directions for one type."""
