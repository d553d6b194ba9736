"""ECS components, and pure functions that convert between components and models."""
