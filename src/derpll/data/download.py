"""Checksummed downloads into the user's cache."""

from collections.abc import Mapping
from pathlib import Path

import platformdirs

from derpll.errors import InputError
from derpll.events import Listener, Notice, Progressed


def download(name: str, base_url: str, checksums: Mapping[str, str], listen: Listener) -> Path:
    """The cache folder for `name`, after fetching each file that is absent or damaged."""
    import pooch  # Slow to import, and most runs download nothing.
    import requests

    folder = platformdirs.user_cache_path("derpll") / name
    downloader = pooch.HTTPDownloader(progressbar=_Meter(listen), chunk_size=2**16)
    pooch.get_logger().setLevel("WARNING")
    for file_name, checksum in checksums.items():
        url = base_url + file_name
        if not (folder / file_name).exists():
            listen(Notice(f"Downloading {url} to {folder}"))
        try:
            pooch.retrieve(url, checksum, file_name, folder, downloader=downloader)
        except (requests.RequestException, ValueError) as error:
            is_network = isinstance(error, requests.RequestException)
            cause = error if is_network else "what arrived does not have the published checksum"
            raise InputError(
                f"Could not download {url}: {cause}. "
                "Try again, or fetch it another way and give its folder as --data-dir."
            ) from error
    return folder


class _Meter:
    """The progress bar that pooch expects, as events."""

    def __init__(self, listen: Listener) -> None:
        self._listen = listen
        self._done = self.total = 0

    def update(self, size: int) -> None:
        self._done += size
        if self.total:
            self._listen(Progressed("downloading", min(self._done, self.total), self.total))

    def reset(self) -> None:
        self._done = 0

    close = reset
