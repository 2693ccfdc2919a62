"""Threads, compilation, limits, progress and atomic writes."""
