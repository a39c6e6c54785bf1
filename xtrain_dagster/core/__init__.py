"""Stages in general: keys, and looking up or building. It names no stage."""
