"""From a source to a whole, unchecked folder."""

from __future__ import annotations

from pathlib import Path

from exportkit.contract.manifest import Digest, Manifest
from exportkit.pipeline.products import Job, Probed, Traced
from exportkit.pipeline.stages import run_stages
from exportkit.system.resources import require_disk
from exportkit.writing.configs import write_configs, write_genai_config, write_tokenizer

_BYTES_PER_PARAMETER = {"fp32": 4, "fp16": 2, "int8": 1.2, "int4": 1.8}  # int4 needs scratch space too
_OTHER_FILES = 2**20


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def build(job: Job, traced: Traced | None = None) -> Manifest:
    """`traced` may come from another job on the same source, whose options differ only in target and precision."""
    source, options, folder = job.source, job.options, job.folder
    size = source.parameter_count * _BYTES_PER_PARAMETER[options.quantize or options.dtype]
    require_disk(folder, int(size) + _OTHER_FILES)
    write_tokenizer(source, folder)
    write_configs(source, options, folder)
    settings = _files(folder)
    product = run_stages(job, traced=traced)
    assert not isinstance(product, Probed)
    manifest = product.write(job)
    manifest.graph.notes[:0] = [*source.notes, *(guard.note for guard in manifest.spec.guards)]
    manifest.graph_files = {name: Digest.of(folder / name) for name in _files(folder) if name not in settings}
    write_genai_config(source, manifest, folder)
    manifest.other_files = [name for name in _files(folder) if name not in manifest.graph_files]
    manifest.write(folder)
    return manifest
