"""Notes the shapes that a pipeline stage is sent. Alone in a replay, it has no stage before it to tell them."""

import sys
from pathlib import Path
from typing import Any

from lastgood.batches.structure import tensors_in
from lastgood.records.batches import StageInputs, TensorEntry
from lastgood.spool.layout import STAGE_INPUTS
from lastgood.system import documents
from lastgood.tensors.contents import dtype_name

_MAX_TENSORS = 64


def note_stage_inputs(spool: Path, inputs: Any) -> None:
    """Records what a pipeline's stage was sent. `inputs` are those of the first step's module call."""
    if "torch.distributed.pipelining" in sys.modules and isinstance(inputs, tuple) and inputs:
        sent = tensors_in(inputs[0])[:_MAX_TENSORS]
        entries = [
            TensorEntry(
                name=str(at), dtype=dtype_name(one.dtype), shape=list(one.shape), requires_grad=one.requires_grad
            )
            for at, one in enumerate(sent)
        ]
        documents.write(spool / STAGE_INPUTS, StageInputs(tensors=entries))
