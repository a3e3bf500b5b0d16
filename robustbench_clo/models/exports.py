"""Loads ONNX files and `torch.export` programs as classifiers with gradients, inner layers and any batch size."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_clo.core.errors import CloBenchError, errors_in, explained
from robustbench_clo.core.randomness import seeded
from robustbench_clo.core.types import Size
from robustbench_clo.models.extras import require_extra
from robustbench_clo.models.graphs import is_random, record
from robustbench_clo.models.identity import fixed_images
from robustbench_clo.models.outputs import part_of, place_of_scores
from robustbench_clo.models.stages import ROUNDING, agree, in_stages
from robustbench_clo.models.wrappers import NONE, Normalized, ToGrey
from robustbench_clo.runtime.devices import exact_fp32

CPU = torch.device("cpu")
HALF_ROUNDING = 0.05


@dataclass(frozen=True)
class Export:
    """An exported network as its library runs it, and the input that it declares."""

    run: Callable[[Tensor], Any]
    shape: Sequence[int | None]
    """None stands for a side that may have any length."""
    dtype: torch.dtype


def load_export(source: Path | torch.export.ExportedProgram, size: Size | None) -> Normalized:
    """Load an export. `size` is the height and width to build it for if it leaves them open."""
    name = source.name if isinstance(source, Path) else type(source).__name__
    with torch.inference_mode(False), torch.no_grad(), exact_fp32(CPU), seeded(0, CPU):
        with explained(f"{source if isinstance(source, Path) else name} cannot be read", "Export the model again."):
            if isinstance(source, Path):
                export = _read_onnx(source) if source.suffix.lower() == ".onnx" else _of(torch.export.load(source))
            else:
                export = _of(source)
        with errors_in(name), explained("Its graph cannot be run", "Check --size, or load it in a file.py:factory."):
            network, sides = _rebuilt(export, size)
    model = Normalized(network, name, {"input_size": (3, *sides), **NONE._asdict()}, None)
    model.assumed = NONE
    return model


def _read_onnx(file: Path) -> Export:
    require_extra("onnx", "An ONNX file")
    import onnx
    from onnx2pytorch import ConvertModel
    from onnxscript.optimizer import optimize

    model = optimize(onnx.load(file))  # onnx2pytorch misreads weights that reach their layer through another node
    for node in model.graph.node:  # onnx2pytorch refuses this attribute even at its default
        for each in [each for each in node.attribute if each.name == "training_mode" and not each.i]:
            node.attribute.remove(each)
    weights = {each.name for each in model.graph.initializer}
    declared = _only([each.type.tensor_type for each in model.graph.input if each.name not in weights])
    names, network = [each.name for each in model.graph.output], ConvertModel(model).eval()

    def run(images: Tensor) -> Any:
        return dict(zip(names, network(images), strict=True)) if len(names) > 1 else network(images)

    shape = [side.dim_value if side.dim_value > 0 else None for side in declared.shape.dim]
    return Export(run, shape, getattr(torch, onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type).name))


def _of(program: torch.export.ExportedProgram) -> Export:
    inputs = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    declared = _only([inputs.get(str(name)) for name in program.graph_signature.user_inputs])
    network, structure = program.module(check_guards=False), program.call_spec.in_spec
    # These checks would refuse the floats that stand in for 8-bit pixels.
    for node in network.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        network.graph.erase_node(node)
    network.recompile()

    def run(images: Tensor) -> Any:
        positional, named = structure.unflatten([images])
        return network(*positional, **named)

    return Export(run, [side if isinstance(side, int) else None for side in declared.shape], declared.dtype)


def _only(inputs: Sequence[Any]) -> Any:
    if len(inputs) != 1:
        raise CloBenchError(f"The exported model has {len(inputs)} inputs. Export one that takes only the images.")
    return inputs[0]


def _rebuilt(export: Export, size: Size | None) -> tuple[nn.Module, Size]:
    """Return the export as a sequence of stages, and the size of its images."""
    if len(export.shape) != 4 or not {export.shape[1], export.shape[3]} & {1, 3, None}:
        raise CloBenchError(f"Its input has the shape {list(export.shape)}. Export it for a batch of images.")
    channels_last = export.shape[1] not in (1, 3) and export.shape[3] in (1, 3)
    batch, channels, height, width = (export.shape[axis] for axis in ((0, 3, 1, 2) if channels_last else range(4)))
    sides = (height, width) if height and width else size
    if sides is None:
        raise CloBenchError("It leaves the size of its images open. Give --size.")

    def output_of(images: Tensor) -> Any:
        # Pixels from 0 to 255 stay floats, since whole numbers would lose the gradients.
        values = images.to(export.dtype) if export.dtype.is_floating_point else images * 255
        with warnings.catch_warnings(action="ignore"):
            return export.run(values.permute(0, 2, 3, 1).contiguous() if channels_last else values)

    samples = fixed_images(sides)[:, : channels or 3]
    samples = torch.cat([samples, 1 - samples[:2]])
    groups = samples[torch.arange(len(samples) * (batch := batch or 1)) % len(samples)].unflatten(0, (-1, batch))
    place = place_of_scores(output_of, groups[0])

    def scores_of(images: Tensor) -> Tensor:
        return part_of(output_of(images), place).reshape(batch, -1)

    graph = record(scores_of, groups[0])
    stages = in_stages(graph, groups[:3])
    rounding = HALF_ROUNDING if export.dtype.itemsize == 2 else 10 * ROUNDING
    # Leaving out the first image puts the others in new company.
    found = stages(groups.flatten(0, 1)[1:].clone())
    expected = torch.cat([scores_of(each.clone()) for each in groups])[1:]
    if not (any(map(is_random, graph.graph.nodes)) or agree(found, expected, rounding)):
        raise CloBenchError("It gives other scores in a batch than for single images. Load it in a file.py:factory.")
    return nn.Sequential(ToGrey(), stages) if channels == 1 else stages, sides
