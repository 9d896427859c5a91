"""Models on ModelScope, named `modelscope:owner/name`, through its own client and in its own cache."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...functional import InputError

log = logging.getLogger("deltafold")

PREFIX = "modelscope:"
DEFAULT_REVISION = "master"


def download(
    repository: str, revision: str | None, *, only: list[str] | None = None, skip: list[str] | None = None
) -> Path:
    """The repository's folder, with `only` these files, or with all whose names match no pattern in `skip`."""
    try:
        from modelscope_hub import HubApi
        from modelscope_hub.errors import HubError
    except ImportError:
        raise InputError(f"{repository} needs the extra: pip install 'deltafold[modelscope]'") from None

    name, revision = repository.removeprefix(PREFIX), revision or DEFAULT_REVISION
    fetch = partial(HubApi().download_repo, name, "model", revision=revision)
    try:
        return fetch(allow_patterns=only, ignore_patterns=skip)
    except (HubError, OSError) as error:
        reason = f"ModelScope did not give {name!r} at {revision!r}: {error}".partition("\n")[0]
    if only is None:  # files are asked for by name only when the cache lacks them
        with suppress(HubError):
            folder = fetch(local_files_only=True)
            log.warning("using cached files, since %s", reason)
            return folder
    raise InputError(reason)
