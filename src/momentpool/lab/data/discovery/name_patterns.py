"""Tokenizes and classifies the names of files, directories, columns and arrays."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from ..images.image_files import HEIC_SUFFIXES

TRAIN = "train"
VAL = "val"
TEST = "test"
NO_GROUP = "none"  # the value of --group that disables grouping

_KEYWORDS_BY_SPLIT = {
    TRAIN: "train training trn trainval learn learning entrainement apprentissage entrenamiento treino treinamento",
    VAL: "val valid validation validate dev development eval evaluation validacion validacao validierung",
    TEST: "test testing tst holdout heldout unseen prueba teste",
}
_SPLITS_BY_KEYWORD = {keyword: split for split, keywords in _KEYWORDS_BY_SPLIT.items() for keyword in keywords.split()}
_COMPOUND_SPLIT_PATTERN = re.compile(r"(.+?)(?:s|sets?|data|dataset|daten|images|imgs|split)")  # trainset, testdata
_IMAGE_KEYWORDS = {"image", "images", "img", "imgs", "photo", "photos", "pictures", "pics", "input", "inputs", "jpeg"}
_ANNOTATION_KEYWORDS = {"label", "labels", "annotation", "annotations", "gt", "truth"}
_MASK_KEYWORDS = _ANNOTATION_KEYWORDS | {
    "mask",
    "masks",
    "seg",
    "segmentation",
    "segmentations",
    "groundtruth",
    "trimaps",
}
_LABEL_KEYWORDS = _ANNOTATION_KEYWORDS | {"class", "classes", "targets"}
_PREDICTION_KEYWORDS = {"submission", "prediction", "predictions", "predicted", "pred", "preds", "result", "results"}
_SPLIT_LIST_KEYWORDS = {"split", "splits", "list", "files", "images", "labels", "ids", "set", "is"}
_UNLABELED_PATTERN = re.compile(r"unlabell?ed|unknown|^pred(ict(ions?)?)?$|inference|submission")
_ID_REGEX = r"(?:u?ids?|identifier|no|nr|num|number)"
_SUBJECT_REGEX = r"(?:patient(?:en)?|pa[cz]iente|subject|proband|participant|person|individual|donor|volunteer)s?"
_GROUP_HEADER_PATTERN = re.compile(
    rf"(?:{_SUBJECT_REGEX}|groups?)(?:{_ID_REGEX}|code|name|key)?"
    rf"|(?:case|study|lesion|slide|video|subj|pat){_ID_REGEX}"
    rf"|{_ID_REGEX}(?:de|du)?(?:{_SUBJECT_REGEX}|group)"
    rf"|[a-z]+{_SUBJECT_REGEX}{_ID_REGEX}"
)
_NUMBERED_CLASS_PATTERN = re.compile(r"(c|class|label|category|grade|stage|level|type)?\d\d?|\d{1,3}[^\W\d]{4,}|n\d{8}")
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".pbm", ".pgm", ".ppm", ".pnm", *HEIC_SUFFIXES),
)
_SUFFIXES_BY_MEDIA_TYPE = {
    "audio": (".wav", ".mp3", ".flac", ".ogg", ".m4a", ".aiff"),
    "video": (".mp4", ".mov", ".avi", ".mkv", ".webm"),
    "signals": (".edf", ".bdf", ".hea", ".fif"),
    "DICOM or volumes": (".dcm", ".nii", ".nii.gz", ".mha", ".mhd", ".nrrd"),
}


@lru_cache(maxsize=4096)  # a directory's name is tokenized once for each of its files
def tokenize_name(name: str) -> tuple[str, ...]:
    """Return the lowercase words and numbers of `name`, without accents: "PublicTest_2" gives public, test and 2."""
    decomposed = unicodedata.normalize("NFKD", name)
    text = "".join(character for character in decomposed if not unicodedata.combining(character))
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()  # camel case
    text = re.sub(r"^([xy])(?=(train|val|test)$)", r"\1 ", text)  # xtrain, ytest
    return tuple(re.findall(r"[^\W\d_]+|\d+", text))


def normalize_name(name: str) -> str:
    """Return `name` in lowercase, without accents, whitespace or punctuation."""
    return "".join(tokenize_name(name))


def normalize_text(text: str) -> str:
    """Remove invisible differences: whitespace variants, control characters and macOS's decomposed accents."""
    visible_text = re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", text))
    return re.sub(r"[\s\x00-\x1f]+", " ", visible_text).strip()


def parse_split(name: str) -> str:
    """Return the split that `name` refers to, or "". "train_val" gives TRAIN, and "train_test" is ambiguous."""
    splits = {_parse_split_token(token) for token in (*tokenize_name(name), normalize_name(name))}
    if TRAIN in splits and TEST in splits:
        return ""
    for split in (TRAIN, TEST, VAL):
        if split in splits:
            return split
    return ""


def get_path_split(parts: Sequence[str]) -> str:
    """Return the split of the innermost path component that refers to one, or ""."""
    return next(filter(None, map(parse_split, reversed(parts))), "")


def strip_split_tokens(name: str) -> str:
    """Return the tokens of `name` that refer to no split, joined by spaces."""
    return " ".join(token for token in tokenize_name(name) if not _parse_split_token(token))


def _parse_split_token(token: str) -> str:
    if token in _SPLITS_BY_KEYWORD:
        return _SPLITS_BY_KEYWORD[token]
    match = _COMPOUND_SPLIT_PATTERN.fullmatch(token)
    return _SPLITS_BY_KEYWORD.get(match[1], "") if match else ""


def strip_role_tokens(name: str) -> tuple[str, ...]:
    """Return the tokens of `name` without image and mask keywords. They are equal for an image and its mask."""
    return tuple(token for token in tokenize_name(name) if token not in _MASK_KEYWORDS and token not in _IMAGE_KEYWORDS)


def contains_mask_keyword(name: str) -> bool:
    return not _MASK_KEYWORDS.isdisjoint(tokenize_name(name))


def contains_image_keyword(name: str) -> bool:
    return not _IMAGE_KEYWORDS.isdisjoint(tokenize_name(name))


def contains_label_keyword(name: str) -> bool:
    """True for "image_class_labels" and "val_annotations"."""
    return not _LABEL_KEYWORDS.isdisjoint(tokenize_name(name))


def contains_prediction_keyword(name: str) -> bool:
    """True for "sample_submission" and "test_predictions", whose labels are not ground truth."""
    return not _PREDICTION_KEYWORDS.isdisjoint(tokenize_name(name))


def is_mask_directory_name(name: str) -> bool:
    """True for "trimaps" and "ground_truth", and False for a class such as "with_mask"."""
    return contains_mask_keyword(name) and strip_role_tokens(name) in ((), ("ground",))


def is_image_directory_name(name: str) -> bool:
    """True for "train_images", and False for "photos", which may be a class next to "drawings"."""
    return strip_split_tokens(name) in ("image", "images", "img", "imgs")


def is_generic_name(name: str) -> bool:
    """True for names that identify no class, such as "images", "test_2" and "unlabeled"."""
    remainder = strip_split_tokens(name)
    has_only_generic_tokens = all(token in _IMAGE_KEYWORDS or token.isdigit() for token in remainder.split())
    return has_only_generic_tokens or bool(_UNLABELED_PATTERN.search(remainder))


def is_unlabeled_directory_name(name: str) -> bool:
    """True for "test" and "unlabeled", and False for "train" and "unknown", which may be classes."""
    return bool(re.fullmatch(r"test(ing)?(set|data|images)?|unlabell?ed(data|images)?", normalize_name(name)))


def is_evaluation_directory_name(name: str) -> bool:
    """True for "val" and "Final_Test", and False for a class such as "test tube"."""
    is_generic = is_generic_name(name) or strip_split_tokens(name) in ("final", "public", "private")
    return is_generic and parse_split(name) in (VAL, TEST)


def is_data_directory_name(name: str) -> bool:
    """True for the conventional names of a directory that contains the class directories."""
    return normalize_name(name) in ("data", "dataset", "images", "imgs")


def is_group_directory_name(name: str) -> bool:
    """True for the name of a single group, such as "patient_017"."""
    return bool(re.fullmatch(r"(patient|subject|participant|subj|sub|case)(id)?\d+", normalize_name(name)))


def is_split_list_name(name: str) -> bool:
    """True for "train_files" and "train_test_split", and False for "test_results"."""
    other_tokens = set(strip_split_tokens(name).split())
    if not other_tokens <= _SPLIT_LIST_KEYWORDS:
        return False
    return len(other_tokens) < len(tokenize_name(name)) or "split" in normalize_name(name)


def is_prediction_header(header: str) -> bool:
    """True for "predicted", "y_pred" and "pred_class", and False for "predator"."""
    return bool(re.search(r"predict|preds?$|^preds?(class|label)", normalize_name(header)))


def is_group_header(header: str) -> bool:
    """True for "Patient ID", and False for "patient_age" and "age_group"."""
    return bool(_GROUP_HEADER_PATTERN.fullmatch(normalize_name(header)))


def is_shard_name(name: str) -> bool:
    """True for "shard_03" and "part-1"."""
    return bool(re.fullmatch(r"(shard|part|batch|chunk)\d+", normalize_name(name)))


def is_serial_name(name: str) -> bool:
    """True for a numbered name that is typical of a year, a batch or a camera, and not of a class."""
    return bool(re.search(r"\d", name)) and not _NUMBERED_CLASS_PATTERN.fullmatch(normalize_name(name))


def is_image_name(name: str) -> bool:
    """True if `name` has the suffix of a supported image format."""
    return name.lower().endswith(_IMAGE_SUFFIXES)


def get_unsupported_media_type(name: str) -> str:
    """Return a media type such as "audio" if `name` has the suffix of non-image data, or else ""."""
    lowercase_name = name.lower()
    for media_type, suffixes in _SUFFIXES_BY_MEDIA_TYPE.items():
        if lowercase_name.endswith(suffixes):
            return media_type
    return ""
