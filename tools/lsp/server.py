"""The protocol's side. All work runs in threads, on a snapshot of the buffers, so that typing never waits for it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from threading import Event
from typing import Any

from lsprotocol import types as t
from pygls.lsp.server import LanguageServer
from pygls.uris import from_fs_path, to_fs_path

from lanec.base.errors import Error, Span
from lanec.ir.builder import NOWHERE

from . import queries
from .analysis import Analysis, Problem, analyse
from .observing import Cancelled
from .project import Project
from .text import Place, normalised

PAUSE = 0.15  # seconds without a keystroke before a lift starts
PATIENCE = 1.5  # seconds that a hover waits for a lift, before it makes do with the last one
UNITS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}
KINDS = {
    **dict.fromkeys(("fn", "layer", "step"), t.CompletionItemKind.Function),
    **dict.fromkeys(("tensor", "parameter", "value"), t.CompletionItemKind.Variable),
    "keyword": t.CompletionItemKind.Keyword,
    "key": t.CompletionItemKind.Property,
    "file": t.CompletionItemKind.File,
    "folder": t.CompletionItemKind.Folder,
}


@dataclass
class Document:
    path: Path
    text: str = ""
    version: int = 0
    analysis: Analysis = field(default_factory=lambda: Analysis([]))
    cancelled: Event = field(default_factory=Event)
    task: asyncio.Task[None] | None = None


class Server(LanguageServer):
    def __init__(self) -> None:
        # Whole texts: pygls would apply a partial change by `splitlines`, which also ends a line at a form feed.
        super().__init__("lanec", version("lanec"), text_document_sync_kind=t.TextDocumentSyncKind.Full)
        self.documents: dict[str, Document] = {}
        self.config: str | None = None

    def project(self) -> Project:
        return Project({x.path: x.text for x in self.documents.values()}, self.config)

    def set_config(self, settings: Any) -> None:
        given = settings.get("config") if isinstance(settings, dict) else None
        root = self.workspace.root_path or os.getcwd()
        self.config = os.path.join(root, os.path.expanduser(given)) if given and isinstance(given, str) else None

    def analyse(self, changed: Path | None = None, pause: float = 0) -> None:
        """Starts again on each document that may depend on `changed`, or on all."""
        for uri, document in self.documents.items():
            running = document.task and not document.task.done()
            if changed in (None, document.path, *document.analysis.paths) or running:
                document.cancelled.set()
                document.cancelled = Event()
                document.task = asyncio.create_task(self._analyse(uri, document, document.cancelled, pause))

    async def _analyse(self, uri: str, document: Document, cancelled: Event, pause: float) -> None:
        await asyncio.sleep(pause)
        if cancelled.is_set():
            return
        with suppress(Cancelled):
            found = await asyncio.to_thread(analyse, self.project(), document.path, cancelled)
            if not cancelled.is_set():
                old = document.analysis
                document.analysis = (
                    found if found.values is not None else replace(found, lines=old.lines, values=old.values)
                )
                diagnostics = [*map(self._diagnostic, found.problems)]
                self.text_document_publish_diagnostics(t.PublishDiagnosticsParams(uri, diagnostics, document.version))

    def _diagnostic(self, problem: Problem) -> t.Diagnostic:
        related = [
            t.DiagnosticRelatedInformation(self.location(x.path, x.span), _sendable(x.message)) for x in problem.related
        ]
        severity = t.DiagnosticSeverity.Error if problem.is_error else t.DiagnosticSeverity.Warning
        return t.Diagnostic(
            self.range(problem.span), _sendable(problem.message), severity, source="lanec", related_information=related
        )

    async def ask(self, params: Any, query: Callable[..., Any], patience: float | None = None) -> Any:
        """A query's answer for a request's place. With `patience`, the query takes the analysis too."""
        if (document := self.documents.get(params.text_document.uri)) is None:
            return None
        project, place = self.project(), self._place(document, params.position)
        if patience and document.task:
            await asyncio.wait([document.task], timeout=patience)
        with suppress(Error):  # the text is no program at all, which a diagnostic says
            more = () if patience is None else (document.analysis,)
            return await asyncio.to_thread(query, project, document.path, place, *more)
        return None

    def _place(self, document: Document, position: t.Position) -> Place:
        lines, (codec, size) = document.text.split("\n"), self._unit()
        at = min(position.line, len(lines) - 1)
        before = lines[at].encode(codec, "replace")[: position.character * size]
        return at + 1, len(before.decode(codec, "ignore")) + 1

    def _unit(self) -> tuple[str, int]:
        chosen: Any = self.workspace.position_encoding or "utf-16"
        return UNITS[getattr(chosen, "value", chosen)]

    def range(self, span: Span) -> t.Range:
        codec, size = self._unit()
        ends = (len(span.text[: span.column - 1 + n].encode(codec, "replace")) // size for n in (0, span.width))
        return t.Range(*(t.Position(span.line - 1, end) for end in ends))

    def location(self, path: Path, span: Span) -> t.Location:
        """An open file keeps the address by which the editor knows it, which may pass through a link."""
        uri = next((uri for uri, x in self.documents.items() if x.path == path), None) or from_fs_path(str(path))
        return t.Location(uri or "", self.range(span))


def _sendable(text: str) -> str:
    return text.encode(errors="replace").decode()


def new_server() -> Server:
    server = Server()

    @server.feature(t.INITIALIZE)
    def initialize(params: t.InitializeParams) -> None:
        server.set_config(params.initialization_options)

    @server.feature(t.TEXT_DOCUMENT_DID_OPEN)
    def opened(params: t.DidOpenTextDocumentParams) -> None:
        item = params.text_document
        path = Path(os.path.realpath(to_fs_path(item.uri) or item.uri.replace("/", "-")))  # untitled: in this folder
        document = server.documents.setdefault(item.uri, Document(path))
        document.text, document.version = normalised(item.text), item.version
        server.analyse()

    @server.feature(t.TEXT_DOCUMENT_DID_CHANGE)
    def changed(params: t.DidChangeTextDocumentParams) -> None:
        if (document := server.documents.get(params.text_document.uri)) and params.content_changes:
            document.text, document.version = normalised(params.content_changes[-1].text), params.text_document.version
            server.analyse(document.path, PAUSE)

    @server.feature(t.TEXT_DOCUMENT_DID_CLOSE)
    def closed(params: t.DidCloseTextDocumentParams) -> None:
        if document := server.documents.pop(params.text_document.uri, None):
            document.cancelled.set()
            server.text_document_publish_diagnostics(t.PublishDiagnosticsParams(params.text_document.uri, []))
            server.analyse(document.path)

    for event in (t.TEXT_DOCUMENT_DID_SAVE, t.WORKSPACE_DID_CHANGE_WATCHED_FILES):
        server.feature(event)(lambda params: server.analyse(pause=PAUSE))

    @server.feature(t.SHUTDOWN)
    def shutdown(params: None) -> None:
        for document in server.documents.values():
            document.cancelled.set()

    @server.feature(t.TEXT_DOCUMENT_HOVER)
    async def hover(params: t.HoverParams) -> t.Hover | None:
        text = await server.ask(params, queries.hover, PATIENCE)
        return t.Hover(t.MarkupContent(t.MarkupKind.Markdown, _sendable(text))) if text else None

    @server.feature(t.TEXT_DOCUMENT_DEFINITION)
    async def definition(params: t.DefinitionParams) -> t.Location | None:
        found = await server.ask(params, queries.definition)
        return server.location(*found) if found else None

    @server.feature(t.TEXT_DOCUMENT_COMPLETION, t.CompletionOptions(trigger_characters=[".", '"', "/"]))
    async def completion(params: t.CompletionParams) -> list[t.CompletionItem]:
        span, found = await server.ask(params, queries.completions, 0) or (NOWHERE.span, [])
        return [
            t.CompletionItem(
                x.label, kind=KINDS[x.kind], detail=x.detail or None, text_edit=t.TextEdit(server.range(span), x.label)
            )
            for x in found
        ]

    return server
