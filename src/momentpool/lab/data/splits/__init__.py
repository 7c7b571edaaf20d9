"""Test, validation and cross-validation splits without data leakage.

A *leakage group* is a set of images that must stay in the same split: duplicates, near duplicates, and images with the
same group in the data, such as a patient. A grouping is an integer array of shape (N,) whose element i is the index of
the first image in the group of image i.

`leakage_groups` builds and merges groupings, `duplicates` finds near duplicates with `neighbors`, and `folds` and
`validation_reserve` assign complete groups to splits.
"""
