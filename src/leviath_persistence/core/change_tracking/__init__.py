"""Change tracking for an agent: its snapshot lineage and its unsaved events."""
