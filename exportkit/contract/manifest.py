"""exportkit.json: what a folder holds, and how to tell that it is whole."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.version import Version
from pydantic import TypeAdapter, ValidationError

from exportkit.contract.options import GraphOptions, require_variant
from exportkit.contract.signature import DECODER, Component, Signature, components
from exportkit.contract.spec import DecoderSpec
from exportkit.errors import InputError, brief
from exportkit.system.files import read_json, require_inside

FORMAT_VERSION = 2
MANIFEST = "exportkit.json"
PARITY = "parity.json"
TRANSFORMERS_CONFIG = "config.4.0.0.json"  # the model's own, where config.json had to change for transformers.js
SENTENCE_MODULES = "modules.json"  # sentence-transformers' list, which no runtime of ours reads
_REQUIRED = ("config.json", "generation_config.json", TRANSFORMERS_CONFIG)
_HASHED_AT_ONCE = 2**24  # bytes. After each part, a hashing thread may wait milliseconds for the interpreter


@dataclass(frozen=True)
class Origin:
    """Where the weights came from. A live model has no `source`."""

    source: str | None = None
    revision: str | None = None
    adapter: str | None = None
    adapter_revision: str | None = None

    @property
    def arguments(self) -> dict[str, str | None]:
        """What has to be given beside `source`, for the same weights."""
        adapter = f"{self.adapter}@{self.adapter_revision}" if self.adapter_revision else self.adapter
        return {"revision": self.revision, "adapter": adapter}


@dataclass(frozen=True)
class Digest:
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Digest:
        size, digest = path.stat().st_size, hashlib.sha256()
        part = memoryview(bytearray(min(size + 1, _HASHED_AT_ONCE)))
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(part):
                digest.update(part[:count])
        return cls(size, digest.hexdigest())


@dataclass(frozen=True)
class TokenizerRecord:
    """What one version of transformers makes of a folder's tokenizer. `exportkit.runtime.text` reads it."""

    transformers: str
    files: dict[str, Digest]  # from which it did so
    changes: dict[str, Any]  # to the entries of tokenizer.json, but for `model`
    model: dict[str, Any]  # that entry, without its tables
    special_tokens: dict[str, Any]  # as a chat template sees them
    chat_template: str | None = None


@dataclass(frozen=True)
class Fingerprint:
    """Of one source weight. `exportkit.loading.fingerprints` says how it is taken and compared."""

    shape: tuple[int, ...]
    norm: float
    projections: tuple[float, ...]


@dataclass(frozen=True)
class Rows:
    """A run of a quantized matrix's rows that stands for one parameter of the model."""

    parameter: str
    count: int
    transposed: bool
    expert: tuple[int, int] | None = None  # for one matrix of a stack: its number, and how many the stack has


@dataclass(frozen=True)
class QuantizedMatrix:
    """Stored as the initializers `<name>.codes`, `<name>.scales` and, if it has them, `<name>.zeros` and `.order`.

    The inputs of a smoothed one are first multiplied by `<name>.factors`, or by those of a matrix with the same input.
    """

    bits: int
    block: int
    parts: list[Rows]
    scheme: str | None = None  # of the checkpoint whose codes these are. Their values are then exactly the model's


@dataclass
class GraphFacts:
    """What building the graph established about it."""

    min_onnxruntime: str | None = None
    shares_buffer: bool = False  # past and present may be one buffer
    packs_rows: bool = False  # the cache holds each row's real tokens from slot 0 on, and none of its padding
    packed_windows: list[int] = field(default_factory=list)  # sliding windows over that cache, which count no padding
    fusions: dict[str, int] = field(default_factory=dict)
    quantized: dict[str, QuantizedMatrix] = field(default_factory=dict)  # by name
    notes: list[str] = field(default_factory=list)
    own_text: bool = False  # it was calibrated, and any budget was met, on the user's text

    def include(self, encoder: GraphFacts) -> None:
        """One record serves a decoder and its encoder."""
        self.min_onnxruntime = max(filter(None, (self.min_onnxruntime, encoder.min_onnxruntime)), key=Version)
        self.fusions = dict(Counter(self.fusions) + Counter(encoder.fusions))
        self.quantized |= encoder.quantized
        self.notes += [note for note in encoder.notes if note not in self.notes]


@dataclass
class OtherVariant:
    """What a manifest says of each graph but the default."""

    options: GraphOptions
    spec: DecoderSpec
    graph: GraphFacts
    graph_files: dict[str, Digest]


@dataclass
class Manifest:
    format_version: int
    origin: Origin
    options: GraphOptions
    spec: DecoderSpec
    graph: GraphFacts
    versions: dict[str, str]
    graph_files: dict[str, Digest]
    other_files: list[str]
    weights: dict[str, Fingerprint] = field(default_factory=dict)  # by name: those rounded, or read only in part
    other_variants: list[OtherVariant] = field(default_factory=list)
    other_notes: list[str] = field(default_factory=list)  # on the other files
    tokenizer_files: dict[str, Digest] | None = None  # as exported, to tell them from the user's. None if unknown
    tokenizer_record: TokenizerRecord | None = None

    @property
    def variants(self) -> list[Manifest]:
        """A manifest for each graph alone, the default first."""
        alone = replace(self, other_variants=[])
        return [alone, *(replace(alone, **vars(each)) for each in self.other_variants)]

    def of_variant(self, name: str | None, folder: Path) -> Manifest:
        """None is the default."""
        by_name = {each.options.variant: each for each in self.variants}
        if name is None:
            return self.variants[0]
        require_variant(name)
        for variant, manifest in by_name.items():
            if variant == name:
                return manifest
        has = (
            f"only {', '.join(map(str, by_name))}" if self.options.variant else "one graph, exported without --variant"
        )
        raise InputError(f"{folder} has no variant {name}, but {has}. Drop --variant, or export with --variant {name}.")

    @property
    def notes(self) -> list[str]:
        """For the summary. One that holds for only some variants names them."""
        variants: dict[str, list[str]] = {}
        for each in self.variants:
            for note in each.graph.notes:
                variants.setdefault(note, []).append(str(each.options.variant))
        everywhere = 1 + len(self.other_variants)
        own = [note if len(names) >= everywhere else f"{', '.join(names)}: {note}" for note, names in variants.items()]
        return own + self.other_notes

    def file(self, component: Component) -> str:
        return component.file(self.options)

    @property
    def components(self) -> dict[Component, Signature]:
        return components(self.spec, self.options)

    @property
    def files(self) -> set[str]:
        """Every file that the export wrote."""
        return {*(name for each in self.variants for name in each.graph_files), *self.other_files, MANIFEST, PARITY}

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_bytes(TypeAdapter(Manifest).dump_json(self, indent=1) + b"\n")

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / MANIFEST
        if not path.is_file():
            problem = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
            raise InputError(f"{folder} {problem}. Pass a folder written by `exportkit export`.")
        try:
            data = json.loads(path.read_bytes())
            version = data["format_version"]
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{folder} has format_version {version}, and this exportkit reads up to {FORMAT_VERSION}. "
                    "Upgrade exportkit, or export the model again."
                )
            manifest = TypeAdapter(cls).validate_python(_from_version_1(data) if version == 1 else data)
        except (OSError, ValueError, KeyError, TypeError, ValidationError) as error:
            raise InputError(f"{path} is damaged ({brief(error)}). Export the model again.") from error
        if any(each.file(DECODER) not in each.graph_files for each in manifest.variants):
            raise InputError(f"{path} is damaged (it lists no graph). Export the model again.")
        for name in manifest.files:
            require_inside(name, path)
        return manifest

    def onnx_graphs(self, folder: Path) -> list[Path]:
        names = map(self.file, self.components) if self.options.format == "onnx" else ()
        return [folder / name for name in names if name in self.graph_files]

    def is_edited(self, folder: Path) -> bool:
        """Whether an ONNX graph was written anew. Weights that changed under the same graph count as damage."""
        recorded = {folder / name: digest for name, digest in self.graph_files.items()}
        graphs = self.onnx_graphs(folder)
        return all(map(Path.is_file, graphs)) and any(Digest.of(path) != recorded[path] for path in graphs)

    def verify(self, folder: Path) -> None:
        """Refuse a folder whose graph files are not the ones that were exported. Its settings may be edited."""
        for name, digest in self.graph_files.items():
            path = folder / name
            if not path.is_file():
                problem = "is missing"
            elif path.stat().st_size != digest.size:
                problem = f"has {path.stat().st_size} bytes, not {digest.size}"
            elif Digest.of(path) != digest:
                problem = "was altered after the export"
            else:
                continue
            edited = " If you edited the graph, check it, and load it with --allow-edits (allow_edits=True)."
            hint = edited if self.is_edited(folder) else ""
            raise InputError(f"{path} {problem}. Copy the folder again, or export the model again.{hint}")
        self.verify_settings(folder)

    def verify_settings(self, folder: Path) -> None:
        for name in self.other_files:
            if name in _REQUIRED or (name.endswith(".json") and name != SENTENCE_MODULES and (folder / name).exists()):
                read_json(folder / name)


def _from_version_1(data: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept no fingerprints. Every other field that it lacks has a default."""
    return data | {"format_version": FORMAT_VERSION, "weights": {}}
