"""A user's program as files that can lie together in any folder."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path

from lanec.base.errors import Error
from lanec.lang.sources import BUNDLED, PRELUDE, Files


def gathered(main: Path, read: Files) -> dict[str, str]:
    """The texts as they were read, by relative name, the main one first.

    Files in and under the main one's folder keep their places. Each other folder becomes one under `used/`.
    """
    own = [path for path in read.texts if path.parent != BUNDLED and path != PRELUDE]
    root = main.parent if main.is_absolute() else read.held.folder
    folders: dict[Path, int] = {}
    names: dict[Path, str] = {}
    for path in sorted(own, key=lambda path: path == main):  # a name that the main file must make up gives way
        if not path.is_absolute():
            name = "model" if read.held.folder else path.as_posix()
        elif root and path.is_relative_to(root):
            name = path.relative_to(root).as_posix()
        else:
            name = f"used/{folders.setdefault(path.parent, len(folders) + 1)}/{path.name}"
        name = re.sub(r"[\\:\x00-\x1f\ud800-\udfff]", "_", name).removesuffix(".step")
        while f"{name}.step" in names.values():
            name += "_"
        names[path] = f"{name}.step"

    texts = {path: read.texts[path] for path in own}
    for (user, spelt), found in read.uses.items():
        if user in names:
            folder = posixpath.dirname(names[user]) or "."
            name = posixpath.relpath(names[found], folder) if found in names else found.name
            if name != posixpath.normpath(spelt):
                statement = re.compile(rf"""\buse\s*(["']){re.escape(spelt)}\1""")
                texts[user], count = statement.subn(f'use "{name}"', texts[user])
                if not count:
                    message = f"`{user.name}` computes the path `{spelt}`, which would not hold in a checkpoint"
                    raise Error(message, "write the path out, or put that file beside the program")
    return {names[path]: text for path, text in texts.items()}
