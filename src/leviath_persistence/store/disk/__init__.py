"""File system primitives: files, directories, names and locks."""
