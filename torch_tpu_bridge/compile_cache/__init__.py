"""Compiled programs, and what tracing found out, kept on disk."""
