"""Loading and listing of runs."""
