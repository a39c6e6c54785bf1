"""Charging for completions, by x402."""
