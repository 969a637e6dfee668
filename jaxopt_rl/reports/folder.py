"""Putting a report's files into a folder, and taking those of an earlier report out.

`.report.json` lists what we wrote, with digests. A file is removed only while it still matches.
"""

import hashlib
import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxopt_rl.storage.disk import set_aside

RECORD = ".report.json"
_OUR_NAMES = re.compile(
    r"(regret(_log|_tuned|_bound)?|regret_and_violation(_tuned)?|distribution"
    r"|(by_agent|by_env|measure|distribution|stopping|tuned)_.+)\.(png|pdf)"
    r"|(summary|tuned|measures|tuned_measures|stopping_.+)\.(csv|tex)|report\.html"
)


def publish(folder: Path, files: Mapping[str, bytes], results: str, *, whole: bool) -> None:
    """Write `files`, and remove our other files unless they still belong with these.

    `results` is a digest of what they show. A `whole` report replaces an earlier one in any case.
    """
    folder.mkdir(parents=True, exist_ok=True)
    earlier = _read_record(folder)
    kept = earlier["files"] if not whole and earlier["results"] == results else {}
    unrecognized = []
    # Only the folder's own entries are candidates, whatever paths the record may hold.
    for path in sorted(folder.iterdir()):
        if not (path.name in files or (path.name not in kept and _OUR_NAMES.fullmatch(path.name))):
            continue
        content = path.read_bytes() if path.is_file() and not path.is_symlink() else None
        ours = content is not None and earlier["files"].get(path.name) == digest(content)
        if ours or (path.name in files and content == files[path.name]):
            path.unlink()
        elif path.name in files:
            set_aside(path, f"{path} may be yours, or edited.")
        else:
            unrecognized.append(path.name)
    # The record goes first, so that it also covers a report that is interrupted.
    written = {name: digest(content) for name, content in files.items()}
    record = json.dumps({"results": results, "files": kept | written}, indent=1)
    for name, content in {RECORD: record.encode(), **files}.items():
        (folder / name).write_bytes(content)
    if whole and unrecognized:
        warnings.warn(
            f"{folder} also holds {', '.join(unrecognized)}: not part of this report, and left in "
            "place as they may be yours.",
            stacklevel=2,
        )


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / RECORD).read_bytes())
        return {"results": record["results"], "files": dict(record["files"])}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {"results": None, "files": {}}
