"""Measuring a run against what the machine allows."""
