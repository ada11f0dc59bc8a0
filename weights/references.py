"""The ways to name a model on the Hugging Face Hub, and the GGUF file that a name such as `Q4_K_M` picks."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

from lanec.base.errors import Error, suggest

from .layout import gguf_parts

NAME = r"\w[\w.-]{0,95}"
PATH = r"(?:\w[\w.+-]*/)*\w[\w.+-]*"
QUANT = r"\w[\w.-]*"
REVISION = re.compile(PATH, re.ASCII)
REFERENCE = re.compile(
    rf"(?P<id>{NAME}(?:/{NAME})?)(?:/(?P<file>{PATH}\.gguf))?"
    rf"(?::(?P<quant>{QUANT}))?(?:@(?P<revision>{PATH}))?(?::(?P<late_quant>{QUANT}))?",
    re.ASCII,
)
URL = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)(?P<path>[^?#]*?)/*(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.IGNORECASE,
)
PAGE = re.compile(rf"(?P<id>{NAME}(?:/{NAME})?)/(?P<kind>tree|blob|resolve|raw|commits?)/(?P<rest>.+)", re.ASCII)
REVISION_THEN_PATH = re.compile(r"(refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+)/?(.*)")
QUANT_NAME = re.compile(r"(?<![a-z0-9])(?:ud-)?(?:[it]?q\d|b?fp?(?:16|32)|(?:mx|nv)fp4)\w*", re.IGNORECASE)
BESIDE_MODELS = ("mmproj", "imatrix")  # GGUF files that hold no language model
FORMS = "write owner/repo, owner/repo:Q4_K_M or owner/repo@revision, or paste the address of the model's page"


class Reference(NamedTuple):
    id: str
    revision: str | None = None  # none for the main branch
    file: str | None = None  # of the weights
    quant: str | None = None
    folder: str = ""  # in which to look for a GGUF


def parse_reference(text: str) -> Reference | None:
    """None if `text` reads as a path."""
    if url := URL.fullmatch(text.strip()):
        found = _from_url(url["path"], parse_qs(url["query"] or ""))
        if found is None:
            raise Error(f"{text.strip()} is not the address of a model, or of one of its files", FORMS)
        return found
    if re.match(r"\w+://", text):
        raise Error(f"{text} is not on huggingface.co", "download it and give its path; for a mirror, set HF_ENDPOINT")
    found = _from_id(text)
    if found is None or found.id.endswith((".gguf", ".safetensors", ".json", ".bin")):
        return None
    return None if found.file and ("/" not in found.id or os.path.isdir(os.path.dirname(text))) else found


def _from_id(text: str) -> Reference | None:
    if not (match := REFERENCE.fullmatch(text)):
        return None
    file, revision, quant = match["file"], match["revision"], match["quant"] or match["late_quant"]
    if revision and not file and revision.endswith(".gguf") and "/" in revision:
        revision, file = _split_revision(revision)
    if (quant and file) or (match["quant"] and match["late_quant"]):
        raise Error(f"`{text}` picks its weights twice", "give one file, or one type such as `:Q4_K_M`")
    return Reference(match["id"], revision, file, quant)


def _from_url(path: str, query: dict[str, list[str]]) -> Reference | None:
    if path.partition("/")[0] in ("datasets", "spaces", "collections", "papers", "docs", "blog"):
        return None
    inside = ""
    if page := PAGE.fullmatch(path):
        revision, inside = map(unquote, _split_revision(page["rest"]))
        found = Reference(page["id"], None if revision == "main" else revision)
        if not REVISION.fullmatch(revision):
            return None
        if page["kind"] == "tree":
            found, inside = found._replace(folder=inside), ""
    elif named := _from_id(unquote(path)):
        found = named
    else:
        return None
    file = PurePosixPath(query.get("show_file_info", [inside])[0])
    if any(place.is_absolute() or ".." in place.parts for place in (file, PurePosixPath(found.folder))):
        return None
    if file.suffix == ".gguf" or (file.suffix == ".safetensors" and "-of-" not in file.name and len(file.parts) == 1):
        return found._replace(file=str(file), folder="")
    return found._replace(folder=str(file.parent)) if len(file.parts) > 1 else found  # the model beside that file


def _split_revision(text: str) -> tuple[str, str]:
    match = REVISION_THEN_PATH.fullmatch(text)
    return (match[1], match[2]) if match else ("", text)


def model_ggufs(names: Collection[str], folder: str = "") -> list[str]:
    """The first part of each model's GGUF. One that is there both whole and split counts once."""
    inside = (name for name in names if name.endswith(".gguf") and PurePosixPath(name).is_relative_to(folder))
    found = {gguf_parts(name)[0] for name in inside if not name.rpartition("/")[2].lower().startswith(BESIDE_MODELS)}
    found = {name for name in found if not re.search(r"[._-]mmproj[._-]", name, re.IGNORECASE)}
    return sorted(name for name in found if name == _unsplit(name) or _unsplit(name) not in found)


def pick_gguf(names: Collection[str], reference: Reference) -> str:
    """Of `m-Q4_K_M` and `m-UD-Q4_K_M`, `Q4_K_M` picks the one whose name says nothing more."""
    models, (id, _, _, quant, folder) = model_ggufs(names, reference.folder), reference
    if not models:
        where = f" in {folder}" * bool(folder)
        hint = "for other weights in a subfolder, run `hf download` and give the folder"
        raise Error(
            f"`{id}` has no GGUF file{where}",
            hint if folder else f"leave `:{quant}` out, and convert it with `--quant`; or name a repository of GGUFs",
        )
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(quant or '')}(?=[./-]|$)", re.IGNORECASE)
    found = [name for name in models if not quant or pattern.search(name)]
    words = {name: set(re.split(r"[./-]", _unsplit(name).rpartition("/")[2].lower())) for name in found}
    plainest = [name for name in found if all(words[name] < words[other] for other in found if other != name)]
    if plainest and (quant or len(found) == 1):
        return plainest[0]
    types = list(dict.fromkeys(kind.upper() for name in models for kind in QUANT_NAME.findall(name)[-1:]))
    listed = ", ".join(types or models)
    if not found:
        assert quant is not None
        raise Error(f"`{id}` has no GGUF of the type {quant}; it has {listed}", suggest(quant.upper(), types, FORMS))
    if quant or len(types) < 2:
        raise Error(f"`{id}` has several sets of weights: {', '.join(found)}", f"name one, as in {id}/{found[0]}")
    usual = "Q4_K_M" if "Q4_K_M" in types else types[0]
    raise Error(f"`{id}` has several sets of weights: {listed}", f"name one, as in {id}/{found[0]} or {id}:{usual}")


def _unsplit(name: str) -> str:
    return re.sub(r"-\d{5}-of-\d{5}\.gguf$", ".gguf", name)
