"""Conversion of raw labels to class names: spelling variants, label lists and missing-value markers."""

from itertools import combinations
from pathlib import Path

import pytest

from momentpool.lab.data.discovery.labels import find_missing_markers, normalize_labels
from momentpool.lab.data.discovery.samples import Sample
from momentpool.lab.errors import LabError


def get_class_names(labels):
    samples = [Sample(str(index), Path(), label) for index, label in enumerate(labels)]
    normalized_samples, _ = normalize_labels(samples, "labels.csv")
    return sorted({sample.label for sample in normalized_samples})


@pytest.mark.parametrize(
    "labels",
    [
        ["rust", "scab", "mite", "rust scab", "scab mite"],
        ["cat;dog", "dog;hen", "cat;hen"],
        ["cat dog", "dog cat", "hen fox"],
        ["cat", "dog", "cow", "hen", "pig", "fox", "cat,dog"],
        ["Edema", "Hernia|Mass", "Edema|Mass", "No Finding"],
        ["['a']", "['b']", "['a', 'b']"],
        ["0", "1", "2", "0 2"],
        ["cat", "dog", "cat, dog"],
        [" ".join(("forest", *tags)) for count in range(5) for tags in combinations("abcde", count)],
    ],
)
def test_rejects_label_lists(labels):
    with pytest.raises(LabError, match="multiple labels for an image"):
        get_class_names(labels)


def test_rejects_continuous_labels():
    with pytest.raises(LabError, match="must be classes, but got continuous values"):
        get_class_names([f"{i}.25" for i in range(30)])


@pytest.mark.parametrize(
    "labels",
    [
        ["sea", "lion", "sea lion"],
        ["1", "1,5", "2", "5"],
        ["dog", "hot dog", "truck", "pickup truck"],
        ["orange", "juice", "orange juice", "milk", "bread", "tea"],
        ["Apple, red", "Apple, green", "tench, Tinca tinca"],
        [f"{rank} of {suit}" for rank in ("ace", "two", "six", "ten") for suit in ("clubs", "hearts", "spades")],
        ["3+4", "4+3", "3+3", "4+4"],
        ["apple", "rotten apple", "pear", "rotten pear"],
        ["a", "A", "Aa", "AA"],
        ["1.1", "1.10", "-1", "1", "0.5"],
        ["B+", "B-", "B"],
        ["C", "C++", "C#"],
        ["1-2", "12", "1", "2"],
    ],
)
def test_keeps_classes_that_resemble_lists_or_variants(labels):
    assert get_class_names(labels) == sorted(labels)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["0,5", "0.5", "0.5", "1"], ["0.5", "1"]),
        (["1.0", "01", "1", "2,0", "2"], ["1", "2"]),
        (["Sea lion", "sea_lion", "sea_lion", "SEA-LION", "no", "No", "No"], ["No", "sea_lion"]),
    ],
)
def test_merges_spelling_variants(labels, expected):
    assert get_class_names(labels) == expected


@pytest.mark.parametrize(
    "labels", [{"None", "Mild"}, {"+", "-"}, {"NA", "EU", "AS", "AF"}, {"Na", "K"}, {"ka", "na", "ma", "a"}]
)
def test_keeps_classes_that_resemble_missing_markers(labels):
    assert not find_missing_markers(labels) & labels
