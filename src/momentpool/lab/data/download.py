"""Download of the files of a built-in dataset, with retries, fallback mirrors and checksums."""

from functools import partial
from pathlib import Path

import pooch
import requests
from requests.adapters import HTTPAdapter
from rich.progress import DownloadColumn
from urllib3.exceptions import MaxRetryError, ReadTimeoutError
from urllib3.util import Retry

from ..console import create_progress_bars, stderr_console, suppress_logging_below_error
from ..errors import LabError
from .builtin import DatasetSpec

_TIMEOUT_SECONDS = 20
_CHUNK_BYTES = 64 * 1024

# Retry covers a request until its response headers arrive. If the body is truncated or times out, the download
# continues with the next mirror.
_RETRY_POLICY = Retry(
    total=2,
    other=0,  # Do not retry TLS errors.
    status_forcelist=(408, 429, *range(500, 600)),
    backoff_factor=2,  # The first retry is immediate, and the second waits 4 seconds.
    respect_retry_after_header=False,  # The header can ask for hours, and another mirror may be available.
    raise_on_status=False,  # Return the last response, so that the error message has its status code.
)


def download_dataset(spec: DatasetSpec, directory: Path) -> None:
    """Download the files of `spec` that `directory` lacks. A file is kept only if its checksum matches.

    Raises:
        LabError: If every mirror fails for a file. The message gives each cause, and the files to download manually.
    """
    stderr_console.print(f"Downloading to {directory}")
    with requests.Session() as session:
        adapter = HTTPAdapter(max_retries=_RETRY_POLICY)
        session.mount("http://", adapter)
        session.mount("https://", adapter)
        for file_name in spec.checksums:
            _download_file(session, spec, file_name, directory)


def _download_file(session: requests.Session, spec: DatasetSpec, file_name: str, directory: Path) -> None:
    """Download `file_name` from the first mirror that serves it with the expected checksum."""
    failures = []
    for mirror in spec.mirrors:
        url = mirror.format(file_name)
        try:
            with suppress_logging_below_error(pooch.get_logger()):
                pooch.retrieve(
                    url,
                    known_hash=f"md5:{spec.checksums[file_name]}",
                    fname=file_name,
                    path=directory,
                    downloader=partial(_stream_to_file, session, file_name),
                )
        except (requests.RequestException, ValueError) as error:
            failure = f"{url}: {_describe_error(error)}"
            stderr_console.print(failure)
            failures.append(failure)
        else:
            return

    lines = [f"Could not download {file_name}."]
    lines += [f"  {failure}" for failure in failures or ["It has no mirror."]]
    lines.append(f"Try again, pass --data-dir if you have the data, or put these files in {directory}:")
    lines += [f"  {name} (md5 {checksum})" for name, checksum in spec.checksums.items()]
    raise LabError("\n".join(lines))


def _stream_to_file(session: requests.Session, description: str, url: str, destination: str, _pooch: object) -> None:
    """Write the response body to `destination` with a progress bar. Pooch supplies the last three arguments."""
    path = Path(destination)
    path.unlink()  # Pooch creates the file with mode 0600. A new file follows the umask.
    with (
        session.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response,
        path.open("xb") as file,
        create_progress_bars(DownloadColumn()) as progress,
    ):
        response.raise_for_status()
        content_length = int(response.headers.get("content-length", 0))
        task_id = progress.add_task(description, total=content_length or None)
        for chunk in response.iter_content(_CHUNK_BYTES):
            file.write(chunk)
            progress.advance(task_id, len(chunk))


def _describe_error(error: requests.RequestException | ValueError) -> str:
    """Return a short cause for a failed download. Pooch raises `ValueError` for a checksum mismatch."""
    if not isinstance(error, requests.RequestException):
        return "checksum mismatch"
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"HTTP {error.response.status_code}"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "truncated response"
    if isinstance(error, requests.exceptions.SSLError):
        return "no trusted TLS connection"
    # Requests reports a read timeout as a ConnectionError, both in the body and after the last retry.
    cause = error.__context__
    if isinstance(cause, MaxRetryError):
        cause = cause.reason
    if isinstance(cause, ReadTimeoutError):
        return f"read timed out after {_TIMEOUT_SECONDS:g} s"
    return "connection failed"
