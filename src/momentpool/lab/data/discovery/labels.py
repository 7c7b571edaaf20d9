"""Converts raw labels to class names, with one label for each image and one spelling for each class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from ...errors import LabError
from ...formatting import format_truncated_list
from .multilabel import find_label_lists, make_multilabel_error
from .samples import Sample

_MISSING_MARKERS = {
    *("", "?", "-", "--"),
    *("NA", "na", "N/A", "n/a", "N.A.", "n.a.", "<NA>", "NaN", "nan", "NAN", "NULL", "null"),
}
_AMBIGUOUS_MISSING_MARKERS = {"none", "unknown", "missing", "unlabeled", "unlabelled", "-1"}
_CODE_REGEXES = {"NA": "[A-Z]{2}", "na": "[a-z]{1,2}"}  # a marker is a class if all other labels match its regex
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#(N/[AD]|NV|[^\W\d]+[!?]|DIV/0!)")
_INTEGER_PATTERN = re.compile(r"\+?(?P<sign>-?)0*(?P<digits>\d+)(?:[.,]0+)?")
_DECIMAL_PATTERN = re.compile(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?", re.IGNORECASE)
_WORD_SEPARATOR_PATTERN = re.compile(r"(?<=[^\W_])[ _]+(?=[^\W_])|(?<=[^\W\d_])-(?=[^\W\d_])")
_PHRASE_PATTERN = re.compile(r"[^\W\d]+( [^\W\d]+)+")
_MAX_DECIMAL_CLASS_COUNT = 20  # a few decimal labels, such as the grades 0.5 and 1.5, are classes
_PLURAL_LABEL_HEADERS = ("labels", "classes", "tags", "categories", "findinglabels")


def canonicalize_label(label: str) -> str:
    """Return a key that is equal for spelling variants of one label.

    Labels of one or two characters keep their case, because "a" and "A" may be different classes.
    """
    integer_match = _INTEGER_PATTERN.fullmatch(label)
    if integer_match:
        return integer_match["sign"] + integer_match["digits"]
    if _DECIMAL_PATTERN.fullmatch(label):
        return label.replace(",", ".")
    key = _WORD_SEPARATOR_PATTERN.sub(" ", unicodedata.normalize("NFC", label))
    is_case_insensitive = len(key) > 2 or key.casefold() in ("no", "ok", "ng")
    return key.casefold() if is_case_insensitive else key


def find_missing_markers(labels: Collection[str]) -> set[str]:
    """Return the values that denote a missing label in a column with the values `labels`.

    The context matters: "NA" next to "EU", "-" next to "+" and "None" next to "Mild" are classes.
    """
    markers = {label for label in labels if label in _MISSING_MARKERS or _SPREADSHEET_ERROR_PATTERN.fullmatch(label)}
    other_labels = set(labels) - markers - {"None"}
    for marker, code_regex in _CODE_REGEXES.items():
        if len(other_labels) > 2 and all(re.fullmatch(code_regex, label) for label in other_labels):
            markers.discard(marker)
    if "+" in other_labels:
        markers -= {"-", "--"}
    if all(map(_INTEGER_PATTERN.fullmatch, other_labels)):
        markers.add("None")
    return markers


def decode_one_hot(rows: np.ndarray, class_names: list[str]) -> list[str]:
    """Return the label of each row of zeros and ones: "" for no class, and names joined by "|" for several."""
    return ["|".join(class_names[column] for column in np.flatnonzero(row)) for row in rows]


def is_determined_by(values: Sequence[str], labels: Sequence[str]) -> bool:
    """True if rows with equal `labels` have equal `values`, as a breed determines the species."""
    return len(set(zip(values, labels, strict=True))) == len(set(labels))


def normalize_labels(samples: list[Sample], source: object, label_header: str = "") -> tuple[list[Sample], list[str]]:
    """Give each class one spelling, and return the updated samples and warnings about merged or ambiguous labels.

    Raises `LabError`, which names `source`, if the labels are multi-label or continuous.
    """
    variant_groups = _group_spelling_variants(samples)
    class_names_by_label = {label: variants[0] for variants in variant_groups for label in variants}
    samples = [sample._replace(label=class_names_by_label[sample.label]) for sample in samples]
    class_names = sorted(variants[0] for variants in variant_groups)

    _check_one_label_per_image(samples, source)
    warnings = _check_label_lists(class_names, source, label_header)
    decimal_names = list(filter(_DECIMAL_PATTERN.fullmatch, class_names))
    if len(decimal_names) > _MAX_DECIMAL_CLASS_COUNT:
        raise LabError(
            f"The labels of {source} must be classes, but got continuous values: "
            f"{format_truncated_list(decimal_names)}."
        )

    merged_labels = [" = ".join(map(repr, variants)) for variants in variant_groups if len(variants) > 1]
    if merged_labels:
        warnings.append(f"Merged spelling variants of a label: {format_truncated_list(merged_labels)}.")
    ambiguous_names = [repr(name) for name in class_names if name.casefold() in _AMBIGUOUS_MISSING_MARKERS]
    if ambiguous_names:
        warnings.append(
            f"Treated {format_truncated_list(ambiguous_names)} as a class. "
            "If it denotes a missing label, remove those images."
        )
    return samples, warnings


def _group_spelling_variants(samples: list[Sample]) -> list[list[str]]:
    """Return the spellings of each class. The first is the shortest for an integer, and else the most frequent."""
    counts = Counter(sample.label for sample in samples)

    def get_sort_key(label: str) -> tuple[int, int, str]:
        integer_length = len(label) if _INTEGER_PATTERN.fullmatch(label) else 0
        return integer_length, -counts[label], label

    variants_by_key = defaultdict(list)
    for label in sorted(counts, key=get_sort_key):
        variants_by_key[canonicalize_label(label)].append(label)
    return list(variants_by_key.values())


def _check_one_label_per_image(samples: list[Sample], source: object) -> None:
    labels_by_name: dict[str, str] = {}
    for sample in samples:
        first_label = labels_by_name.setdefault(sample.name, sample.label)
        if first_label != sample.label:
            raise make_multilabel_error(source, f"{sample.name} is both {first_label!r} and {sample.label!r}")


def _check_label_lists(class_names: list[str], source: object, label_header: str) -> list[str]:
    """Raise if class names are lists of other labels. For a single phrase, such as "sea lion", return a warning."""
    has_plural_header = label_header in _PLURAL_LABEL_HEADERS
    label_lists = find_label_lists(class_names, has_plural_header=has_plural_header)
    if not label_lists:
        return []
    if len(label_lists) == 1 and not has_plural_header and _PHRASE_PATTERN.fullmatch(label_lists[0]):
        return [f"Treated {label_lists[0]!r} as a separate class, although its words are also classes."]
    error = make_multilabel_error(source, format_truncated_list(label_lists, format_item=repr))
    raise LabError(f"{error} If each of these is a separate class, write it as one word, such as a_b.")
