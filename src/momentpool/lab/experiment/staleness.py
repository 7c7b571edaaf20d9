"""Refuses to resume an output directory whose runs came from different code or input files."""

from pathlib import Path

from ..errors import LabError
from ..formatting import format_truncated_list
from .fingerprint import Fingerprint
from .inputs import INPUTS_FILE, list_changed_inputs


def check_code_unchanged(
    directory: Path, stored_version: str | None, fingerprint: Fingerprint, *, is_trial: bool
) -> None:
    """Raise `LabError` unless `fingerprint` matches `stored_version` and the recorded input files are unchanged.

    `fingerprint` is that of the trial function or the --model, or holds only the version that the user passed.
    """
    if stored_version is None:  # there are no runs yet, or they predate fingerprints
        (directory / INPUTS_FILE).unlink(missing_ok=True)
        return
    subject = "function" if is_trial else "--model"
    if fingerprint.error:
        cause = f"runs of a {subject} that may have changed: cloudpickle cannot serialize it ({fingerprint.error})"
    elif stored_version != fingerprint.digest:
        cause = f"runs of another {subject}, or of this one before a change to its code or to the values that it uses"
    else:
        # An explicit version has no strings, and disables this check.
        changed_paths = list_changed_inputs(directory) if fingerprint.strings else []
        if not changed_paths:
            return
        quoted_paths = [repr(path) for path in changed_paths]
        cause = f"runs that read {format_truncated_list(quoted_paths)}, which changed or moved since"
    out_option = "out" if is_trial else "--out"
    version_option = f"version={stored_version!r}" if is_trial else f"--model-version {stored_version}"
    raise LabError(
        f"{directory} holds {cause}. Choose another {out_option}, "
        f"or pass {version_option} if the change cannot affect the scores."
    )
