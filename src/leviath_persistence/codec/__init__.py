"""Parsing and serialization of models."""
