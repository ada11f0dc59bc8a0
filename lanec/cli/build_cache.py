"""`lanec cache`."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any

from typer import Option

from lanec.base import cache_owners
from lanec.base.cache import cache_folder
from lanec.base.errors import Error
from lanec.base.units import size_text

from .flags import text_option
from .layout import table
from .output import show


def cache(
    remove: Annotated[list[str] | None, text_option("MODEL", "Remove a listed model's entries. Repeatable.")] = None,
    clear: Annotated[bool, Option("--clear", help="Remove every entry.")] = False,
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List the build cache by model and size, or remove entries."""
    if remove and clear:
        raise Error("`--clear` removes every model, so it takes no `--remove`", "give one of the two")
    freed = {"freed": cache_owners.remove(remove or None)} if remove or clear else {}
    owned, other, total = cache_owners.usage()
    models = [
        {"model": x.model, "builds": x.builds, "bytes": x.size, "used": datetime.fromtimestamp(x.used).astimezone()}
        for x in owned
    ]
    show({"folder": cache_folder(), "models": models, "other": other, "bytes": total, **freed}, json, _lines)


def _lines(result: dict[str, Any]) -> Iterator[str]:
    if "freed" in result:
        yield f"Removed {size_text(result['freed'])}"
    yield f"{result['folder']}: {size_text(result['bytes'])}"
    rows = [[x["model"], size_text(x["bytes"]), x["builds"], f"{x['used']:%Y-%m-%d %H:%M}"] for x in result["models"]]
    if result["other"]:
        rows.append(["(no model)", size_text(result["other"]), "", ""])
    yield from table(["model", ">size", ">builds", "last used"], rows)
