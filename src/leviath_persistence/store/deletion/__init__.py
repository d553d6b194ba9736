"""Deletion of runs and orphaned directories, and journal compaction."""
