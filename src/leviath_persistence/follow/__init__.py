"""Watching of runs from asyncio."""
