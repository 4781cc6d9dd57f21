"""The tensors of a recording. Files are named by their contents, so replicas and frozen weights are stored once."""

import functools
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import Tensor

from harness import wording
from harness.evidence.record import Record
from harness.instruments.replay.recording import Stored, path_of
from harness.rank import flat_shards, tensors

_OWN_FILE_FROM = 64 << 10  # bytes; smaller tensors share a file for each rank and step
_NO_FILE = "-"
_CONTENT = "bytes"  # the one tensor in each file


class NoRoom(Exception):
    pass


class Writer:
    def __init__(self, folder: Path, rank: int, ranks_on_node: int, max_bytes: int | None) -> None:
        self._folder, self._rank, self._ranks_on_node = folder, rank, ranks_on_node
        folder.mkdir(exist_ok=True)
        self._room = min(max_bytes or 2**63, shutil.disk_usage(folder).free // 2)
        self.used = 0
        self._step = 1
        self._small = bytearray()
        self._places: dict[str, tuple[str, int]] = {}  # key -> file and start, for this step and for the one before
        self._earlier_places: dict[str, tuple[str, int]] = {}
        self._plain_forms: dict[tuple[object, ...], tuple[Any, ...]] = {}

    def store(self, tensor: Tensor, replicated: bool = False, checksum_only: bool = False) -> Stored:
        """`replicated`: the other ranks hold the same, unless it is a shard. Raises NoRoom."""
        if (content := tensors.plain_memory(tensor)) and not tensors.is_flat_shard(tensor):
            if (kind := (tensor.dtype, tensor.shape, tensor.stride())) not in self._plain_forms:
                self._plain_forms[kind] = _described(tensor)[3:]
            form = self._plain_forms[kind]
        else:
            described = _described(tensor)
            content, form = tensors.raw(tensors.dense(tensor).permute(described.order)).data, described[3:]
            replicated = replicated and not tensors.describe(tensor).sharded
        key = key_of(content)
        if not (place := self._places.get(key) or self._earlier_places.get(key)):
            is_shared = replicated and len(content) >= _OWN_FILE_FROM
            if checksum_only and is_shared:
                place = _NO_FILE, 0
            else:
                self._claim_room(len(content) * (1 if is_shared else self._ranks_on_node))
                place = self._write(key, content)
        self._places[key] = place
        return Stored(*place, key, *form)

    def end_step(self, recording: Record) -> None:
        """Raises NoRoom."""
        self._save(memoryview(self._small), self._shared_file)
        try:
            path_of(self._folder, self._rank, self._step).write_text(recording.model_dump_json(), encoding="utf-8")
        except OSError as error:
            raise NoRoom(f"the recording could not be written: {error.strerror}") from error
        self._step += 1
        self._small, self._places, self._earlier_places = bytearray(), {}, self._places

    @property
    def _shared_file(self) -> str:
        return f"rank-{self._rank}-step-{self._step}.safetensors"

    def _claim_room(self, size: int) -> None:
        if self.used + size > self._room:
            raise NoRoom(f"the recording may take only {wording.size(self._room)} of scratch space")
        self.used += size

    def _write(self, key: str, content: memoryview) -> tuple[str, int]:
        if len(content) < _OWN_FILE_FROM:
            self._small += content
            return self._shared_file, len(self._small) - len(content)
        if not self._link(file := f"{key}.safetensors"):
            self._save(content, file)
        return file, 0

    def _link(self, file: str) -> bool:
        """Shares the file of another recording of this job, since its runs mostly start from the same weights."""
        for other in self._folder.parent.glob(f"*/{file}"):
            with suppress(OSError):
                if other.stat().st_size:  # it is empty until it is whole
                    (self._folder / file).hardlink_to(other)
                    return True
        return False

    def _save(self, content: memoryview, file: str) -> None:
        try:
            (path := self._folder / file).touch(exist_ok=False)  # the first rank to get here writes it for all
            save_file({_CONTENT: np.frombuffer(content, np.uint8)}, unfinished := path.with_suffix(".part"))
            unfinished.replace(path)
        except FileExistsError:
            pass
        except (OSError, SafetensorError) as error:
            raise NoRoom(f"the recording could not be written: {error}") from error


class Reader:
    def __init__(self, folder: Path, when_lacking: Callable[[], object] = lambda: None) -> None:
        """`when_lacking` is called for a tensor of which only the checksum was kept, and should not return."""
        self._folder, self._when_lacking = folder, when_lacking
        self._open_shared = functools.lru_cache(16)(self._open)

    def load(self, stored: Stored) -> Tensor:
        """A new tensor on the CPU."""
        if stored.parts:
            return functools.reduce(Tensor.add_, map(self.load, stored.parts)).div_(stored.divisor)
        if stored.file == _NO_FILE:
            self._when_lacking()
        in_memory = [stored.shape[dim] for dim in stored.order]
        loaded = torch.empty(in_memory, dtype=getattr(torch, stored.dtype), device="cpu")
        if loaded.numel():
            file = self._open(stored.file) if stored.file.startswith(stored.key) else self._open_shared(stored.file)
            loaded.view(-1).view(torch.uint8).copy_(file[stored.start : stored.start + loaded.nbytes])
        return loaded.permute([stored.order.index(dim) for dim in range(loaded.dim())])

    def load_whole(self, own: Stored, parts: Iterable[Stored | None]) -> Tensor | None:
        """`parts` has every rank's, and is read only if `own` is a shard. None if the shards cannot be placed."""
        if own.opaque:
            return None
        if own.offsets is None:
            return self.load(own)
        whole = torch.empty(own.whole, dtype=getattr(torch, own.dtype), device="cpu")
        blocks = {(*own.offsets, *own.shape): own}
        for part in parts:
            if part and part.offsets is not None and part.whole == own.whole:
                blocks.setdefault((*part.offsets, *part.shape), part)
        for part in blocks.values():
            block = part_of(whole, part)
            block.copy_(self.load(part).reshape(block.shape))
        return whole if sum(int(np.prod(part.shape)) for part in blocks.values()) == whole.numel() else None

    def _open(self, file: str) -> Any:
        opened: Any = safe_open(self._folder / file, "pt")
        return opened.get_tensor(_CONTENT)


def key_of(content: memoryview) -> str:
    return f"{xxhash.xxh3_64_hexdigest(content)}-{len(content)}"


def holds(part: Tensor, stored: Stored) -> bool:
    """Whether the tensor already has the stored value. Hashing it is faster than loading that value."""
    if stored.shape != list(part.shape):
        return False
    if stored.order == sorted(stored.order) and (content := tensors.plain_memory(part)):
        return key_of(content) == stored.key
    own = tensors.dense(part)
    return own.shape == part.shape and key_of(tensors.raw(own.permute(stored.order)).data) == stored.key


def _described(tensor: Tensor) -> Stored:
    """Returns all but the place and the key."""
    info, part = tensors.describe(tensor), tensors.dense(tensor)
    summands, divisor = tensors.summands_of(tensor)
    return Stored(
        file="",
        start=0,
        key="",
        dtype=tensors.dtype_name(part.dtype),
        shape=list(part.shape),
        order=sorted(range(part.dim()), key=lambda dim: -part.stride()[dim]),
        whole=info.shape,
        offsets=[block.start for block in tensors.block_of(tensor)] if info.sharded and not info.opaque else None,
        flat=info.sharded and flat_shards.shard_of(tensor) is not None,
        summands=summands,
        divisor=divisor,
        opaque=info.opaque or part.numel() != tensors.local(tensor).numel(),
        sparse=tensor.is_sparse,
    )


def part_of(whole: Tensor, stored: Stored) -> Tensor:
    if stored.fused and stored.offsets:
        dim, count = stored.fused
        return torch.unflatten(whole, dim, (count, -1)).narrow(
            dim + 1, stored.offsets[dim] // count, stored.shape[dim] // count
        )
    block = tuple(slice(at, at + size) for at, size in zip(stored.offsets or (), stored.shape, strict=False))
    return (whole.flatten() if stored.flat else whole)[block]
