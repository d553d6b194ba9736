"""Aggregation over many runs: totals, trees and usage reports."""
