"""Detects multi-label data, in which one label string is a list of several labels."""

import re
from collections import Counter

from ...errors import LabError

_LIST_SYNTAX_REGEX = r"[|;\[\]'\"]+"
_PUNCTUATION_REGEXES = (_LIST_SYNTAX_REGEX, "[,+]")
_SEPARATOR_REGEXES = (*_PUNCTUATION_REGEXES, r"[,+&/]|\band\b", r"[\s,]+")  # from the least to the most ambiguous
_MIN_LIST_FRACTION = 0.2  # of the distinct labels
_MIN_LABELS_PER_TAG = 3  # tags combine freely, so a few tags produce many distinct labels


def make_multilabel_error(source: object, evidence: str) -> LabError:
    return LabError(
        f"{source} has multiple labels for an image: {evidence}. "
        "Multi-label classification is not supported: each image must have exactly one class."
    )


def find_label_lists(labels: list[str], *, has_plural_header: bool) -> list[str]:
    """Return the distinct `labels` that are lists of labels.

    A single "orange juice" among many classes is not a list, and neither is "Apple, red". A plural header, such as
    "tags", is evidence that punctuated labels are lists.
    """
    labels = [label for label in labels if not re.fullmatch(r"\d+,5", label)]  # half grades with a decimal comma
    for separator_regex in _SEPARATOR_REGEXES:
        tokenized = _TokenizedLabels(labels, separator_regex)
        if tokenized.has_repeated_token():
            continue  # a list repeats no label, but the Gleason score 3+3 repeats a token
        label_lists = (
            tokenized.find_lists_of_known_labels()
            or tokenized.find_reordered_lists(has_plural_header=has_plural_header)
            or tokenized.find_extended_lists()
        )
        if label_lists:
            return label_lists
    return []


class _TokenizedLabels:
    """Labels split at one separator. Each `find_` method returns an empty list if its evidence is insufficient."""

    def __init__(self, labels: list[str], separator_regex: str) -> None:
        self._labels = labels
        self._separator_regex = separator_regex
        self._is_punctuation = separator_regex in _PUNCTUATION_REGEXES
        self._tokens = {label: _split_label(label, separator_regex) for label in labels}
        self._token_sets = {label: frozenset(tokens) for label, tokens in self._tokens.items()}
        self._distinct_sets = set(self._token_sets.values())
        self._candidates = [label for label in labels if len(self._token_sets[label]) > 1]
        self._min_list_count = _MIN_LIST_FRACTION * len(labels)

    def has_repeated_token(self) -> bool:
        return any(len(self._token_sets[label]) < len(self._tokens[label]) for label in self._labels)

    def find_lists_of_known_labels(self) -> list[str]:
        """Find labels whose tokens all occur as labels too: "cat,dog" next to "cat" and "dog"."""
        matches = [
            label
            for label in self._candidates
            if all(frozenset([token]) in self._distinct_sets for token in self._token_sets[label])
        ]
        has_permutations = len({self._token_sets[label] for label in matches}) < len(matches)
        is_conclusive = has_permutations or self._is_punctuation or len(matches) >= self._min_list_count
        return matches if is_conclusive else []

    def find_reordered_lists(self, *, has_plural_header: bool) -> list[str]:
        """Find labels that differ only in order, or that share a token at different positions: "cat;dog", "dog;hen".

        No token needs to occur as a label.
        """
        first_tokens = {self._tokens[label][0] for label in self._candidates}
        permutation_counts = Counter(self._token_sets[label] for label in self._candidates)
        matches = []
        for label in self._candidates:
            has_moved_token = not first_tokens.isdisjoint(self._tokens[label][1:])
            has_permutation = permutation_counts[self._token_sets[label]] > 1
            if has_permutation or (self._is_punctuation and (has_plural_header or has_moved_token)):
                matches.append(label)
        return matches if len(matches) >= self._min_list_count else []

    def find_extended_lists(self) -> list[str]:
        """Find labels that consist of another label and one more token: "Edema|Mass" next to "Edema"."""
        matches = [
            label
            for label in self._candidates
            if any(self._token_sets[label] - {token} in self._distinct_sets for token in self._token_sets[label])
        ]
        if self._separator_regex == _LIST_SYNTAX_REGEX and any(re.search(r"[|;\[]", label) for label in matches):
            return matches
        vocabulary = {token for token_set in self._distinct_sets for token in token_set}
        is_tag_vocabulary = len(self._labels) > _MIN_LABELS_PER_TAG * len(vocabulary)
        return matches if is_tag_vocabulary and len(matches) > len(self._labels) / 3 else []


def _split_label(label: str, separator_regex: str) -> list[str]:
    tokens = (token.strip(" ,").casefold() for token in re.split(separator_regex, label))
    return [token for token in tokens if token]
