"""MkDocs hooks for the pages that are not in docs/: the top-level files, sources and the reference.

The manual's links are written for the repository. Here they are turned into the site's.
"""

from __future__ import annotations

import importlib
import inspect
import logging
import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
TOP_PAGES = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md": "CONTRIBUTING.md",
}
LINK = re.compile(r"(```.*?```|`[^`\n]*`)|\]\((?!https?:)([^)#]+)", re.DOTALL)
ROLE = re.compile(r":(?:attr|class|data|exc|func|meth|mod):(<code>)~?")

# Each module of the reference, with what users import from below it.
MODULES: dict[str, list[str]] = {
    "tirx_sync": ["tirx_sync.toolchain.nvidia.compile_ptx"],
    "tirx_sync.testing": [],
    "tirx_sync.sim": ["tirx_sync.sim.triton_driver"],
    "tirx_sync.kernels": [],
    "tirx_sync.distributed": [],
}
# The classes that users get from a module's calls, and never import.
RESULTS = {
    "tirx_sync": [
        "_emit.Emitted",
        "_emit.Resources",
        "diagnostics.Location",
        "protocols.channel.Sender",
        "protocols.channel.Receiver",
        "protocols.channel.Exchange",
        "protocols._peer_signals.PeerFlag",
        "protocols.layout.Region",
        "protocols.tmem_allocator.TmemBlock",
    ],
    "tirx_sync.testing": ["device.Device"],
    "tirx_sync.kernels": ["gemm.roles.GemmTile"],
}
RESULT = "::: {}.{}\n    options:\n      show_root_full_path: false"
INTRINSICS = """# tirx_sync.ptx

[Intrinsics](../intrinsics.md) has the conventions that these calls share, and lists
[TVM 0.26's spellings](../intrinsics.md#tvm-026s-spellings) beside the ones to prefer.

::: tirx_sync.ptx
    options:
      show_root_heading: false
      show_root_toc_entry: false
      show_if_no_docstring: true
      show_object_full_path: true
      show_labels: false
      show_signature_annotations: true
      group_by_category: false
"""

log = logging.getLogger("mkdocs.hooks")


def reference(name: str) -> str:
    module = importlib.import_module(name)
    for public in module.__all__:
        if not inspect.getdoc(getattr(module, public)):
            log.warning("%s.%s has no docstring", name, public)
    names = [*(f"{name}.{public}" for public in module.__all__), *MODULES[name]]
    summary = str(module.__doc__).partition("\n\n")[0]
    results = [RESULT.format(name, each) for each in RESULTS.get(name, ())]
    return "\n\n".join([f"# {name}", summary, *(f"::: {each}" for each in names), *results])


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def add(uri: str, text: str) -> None:
        if old := files.get_file_from_path(uri):
            files.remove(old)
        files.append(File.generated(config, uri, content=text))

    def page_of(path: Path) -> str:
        if path.is_relative_to(DOCS):
            return str(path.relative_to(DOCS))
        if path in TOP_PAGES:
            return TOP_PAGES[path]
        name = path.relative_to(ROOT)
        uri = f"source/{str(name).lstrip('.')}.md"
        if path.is_dir():
            inside = {child.name: page_of(child) for child in sorted(path.glob("*.py"))}
            links = {n: os.path.relpath(to, Path(uri).parent) for n, to in inside.items()}
            add(uri, f"# {name}/\n\n" + "\n".join(f"- [{n}]({to})" for n, to in links.items()))
        elif path.exists():  # MkDocs reports a link to one that does not.
            language = {".h": "cpp", ".cu": "cuda"}.get(path.suffix, path.suffix[1:])
            add(uri, f"# {name}\n\n````{language}\n{path.read_text('utf-8')}````")
        return uri

    def relink(page: Path) -> str:
        return LINK.sub(
            lambda found: found[1] or f"]({page_of((page.parent / found[2]).resolve())}",
            page.read_text("utf-8"),
        )

    for page in [*TOP_PAGES, *sorted(DOCS.glob("*.md"))]:
        add(page_of(page), relink(page))
    for name in MODULES:
        add(f"reference/{name}.md", reference(name))
    add("reference/tirx_sync.ptx.md", INTRINSICS)
    return files


def on_page_content(html: str, **_: object) -> str:
    """Drop Sphinx's roles from the docstrings, and keep the names that they mark."""
    return ROLE.sub(r"\1", html)
