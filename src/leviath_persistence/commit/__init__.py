"""The commit logic that both stores share: read the stored state, decide, and plan. No I/O."""
