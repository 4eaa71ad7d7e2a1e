"""Fits neuron predictors and expert skip rules, and measures their cost in quality."""
