"""Saving of a snapshot in three steps: read the stored state, decide, and write."""
