"""Marking answers by a judge, and the test that a judge must pass first."""
