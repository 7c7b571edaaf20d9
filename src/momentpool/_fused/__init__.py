"""Batch norm, ReLU and pooling as one operator, which never stores the normalized tensor."""
