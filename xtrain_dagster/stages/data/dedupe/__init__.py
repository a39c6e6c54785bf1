"""Rows that repeat others: exactly, nearly, in meaning, or across the split."""
