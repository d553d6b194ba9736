"""Validation of files against Leviath's parser, and export of the schemas for other tools."""
