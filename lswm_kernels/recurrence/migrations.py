"""How `LSWM` and `LSWMEncoder` read what earlier releases stored. `constants` gives the rule.

0.1     No buffers, and so no offsets, input scale, residual sum or output gain.
0.2     `residual`, `cells.N.offset` and `cells.N.input_scale` [2], each only if its feature is on.
        An infinite limit means none. No output gain.
Today   No limit is stored as 0. A layer with a gain adds `output_gain`, and stores each
        `input_scale` as [2, 1]. So any shard with an `input_scale` [2] says "no gain", and a loader
        that skips these migrations stops at the shape. `_metadata` lists the features that are off.

0.1 and 0.2 both have version 1 in `_metadata`.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lswm_kernels._core.constants import Entries, constant, keep_stored_paths

if TYPE_CHECKING:
    from lswm_kernels.recurrence.layers import LSWM
    from lswm_kernels.recurrence.layers.cell import Cell

VERSION = 2
EARLIER_SETTINGS = (
    'Release 0.2 had output_gain=1. Release 0.1 had init="published", residual=False, '
    "input_limit=None and output_gain=1."
)
FEATURES_OFF = "features_off"  # the key in a layer's `_metadata`

# The values at which a buffer changes nothing.
_NEUTRAL: dict[str, Any] = {"residual": 0, "output_gain": 1, "offset": 0, "input_scale": (1, 0)}
_AUTHORS_MATRICES = ("W_f", "W_i", "W_q", "W_k", "W_v", "W_o")


def constants_of(layer: "LSWM") -> dict[str, Tensor | None]:
    """Every constant that a layer of this size can have, by its key."""
    found = {"residual": layer.residual, "output_gain": layer.output_gain}
    for index, cell in enumerate(layer.cells):
        found[f"cells.{index}.offset"] = cell.offset
        found[f"cells.{index}.input_scale"] = cell.input_scale
    return found


def migrate_layer(layer: "LSWM", entries: Entries, metadata: dict[str, Any]) -> None:
    constants = constants_of(layer)
    scales = [entries[key] for key in constants if key.endswith("input_scale") and key in entries]
    if scales and scales[0].dim() == 1:
        entries["output_gain"] = scales[0].new_ones(())
    if (like := _bias_if_all_cells_are_stored(layer, entries)) is not None:
        absent = {k: v for k, v in constants.items() if v is not None and k not in entries}
        off = metadata.get(FEATURES_OFF, ())
        if metadata.get("version") == 1:
            off = [key for key in absent if _was_off(key, entries, scales, layer.bidirectional)]
        for key in absent.keys() & off:
            neutral = constant(_NEUTRAL[key.rpartition(".")[2]]).to(like.device, like.dtype)
            shape = absent[key].shape
            entries[key] = neutral.repeat(shape) if key.endswith("offset") else neutral
    gain = entries.get("output_gain")
    if layer.output_gain is None and gain is not None and (gain.is_meta or gain == 1):
        del entries["output_gain"]


def _bias_if_all_cells_are_stored(layer: "LSWM", entries: Entries) -> Tensor | None:
    """A checkpoint that lacks a cell's weight or bias may have lost buffers too."""
    for index in range(len(layer.cells)):
        # Pruning and parametrizations add to a parameter's name.
        own = [key for key in entries if key.startswith(f"cells.{index}.")]
        own = [key for key in own if ".projection." not in key]
        biases = [entries[key] for key in own if "bias" in key]
        if not biases or not any("weight" in key for key in own):
            return None
    return biases[0]


def _was_off(key: str, entries: Entries, scales: list[Tensor], bidirectional: bool) -> bool:
    """Whether 0.1 or 0.2 could have written the other entries without `key`, or it was deleted."""
    if key == "residual":
        return True
    if key == "output_gain":
        return not scales
    has_offsets = any(name.endswith(".offset") for name in entries)
    values = [scale.flatten().tolist() for scale in scales]
    if key.endswith("offset"):  # offsets came with a gain on the first layer's input
        return not has_offsets and all(gain == 1 for gain, _ in values)
    if int(key.split(".")[1]) < 1 + bidirectional:
        return not has_offsets and not scales
    return all(limit == torch.inf for _, limit in values)


def migrate_cell(cell: "Cell", entries: Entries) -> None:
    stored = entries.get("input_scale")
    if stored is not None and cell.input_scale is not None and stored.numel() == 2:
        entries["input_scale"] = stored.masked_fill(stored.isinf(), 0).view_as(cell.input_scale)


def migrate_encoder(entries: Entries) -> None:
    """From the class of LSWM's author, which has an `nn.Linear` for each matrix."""
    for kind in ("weight", "bias"):
        keys = [f"{matrix}.{kind}" for matrix in _AUTHORS_MATRICES]
        if all(key in entries for key in keys):
            entries[f"lswm.cells.0.{kind}"] = torch.stack([entries.pop(key) for key in keys])


def unpickled_layer(layer: "LSWM") -> None:
    if not hasattr(layer, "_output_gain"):
        layer._output_gain = 1
        layer.register_buffer("output_gain", None)
    if not hasattr(layer, "_residual"):
        layer._residual = False
        layer.register_buffer("residual", None)


def unpickled_cell(cell: "Cell") -> None:
    if hasattr(cell, "_has_output_gain"):
        return
    cell._has_output_gain, cell._bias_shape = False, cell.bias.shape
    if not hasattr(cell, "_input_limit"):
        cell._layer, cell._input_limit = 0, None
        cell.register_buffer("offset", None)
        cell.register_buffer("input_scale", None)
    if cell.input_scale is not None:
        cell.input_scale.masked_fill_(cell.input_scale.isinf(), 0)


def keep_paths_of_moved_classes() -> None:
    from lswm_kernels.recurrence.layers.cell import Cell
    from lswm_kernels.recurrence.layers.encoder import LSWMEncoder

    keep_stored_paths(
        {
            "lswm_kernels.recurrence.layers.Cell": Cell,  # 0.1
            "lswm_kernels.recurrence.cell.Cell": Cell,
            "lswm_kernels.recurrence.encoder.LSWMEncoder": LSWMEncoder,
        }
    )
