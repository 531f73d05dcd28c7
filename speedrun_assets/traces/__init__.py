"""Profiler traces that explain themselves."""

from speedrun_assets.traces.summary import Summary, summarize

__all__ = ["Summary", "summarize"]
