"""Hosting of agents: creation, recovery, mutual exclusion and background saves."""
