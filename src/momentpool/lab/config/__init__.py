"""Pooling configs, training recipes and their defaults. This package does not import torch."""
