"""Converts a model to an ONNX graph, from raw pixels to class probabilities."""

import importlib.metadata
import json
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

from medsearch_jax.errors import UserError
from medsearch_jax.export.metadata import build_metadata, get_fixed_input_size
from medsearch_jax.genome import Node, Size, Task
from medsearch_jax.model import Model, get_node_weights
from medsearch_jax.model.trained import get_normalization_stats

INPUT, LOGITS, OUTPUT = "pixels", "logits", "probabilities"

# Old enough for the runtimes in use, and new enough for `Shape` with a range of axes.
OPSET = 17


def build_onnx(model: Model) -> onnx.ModelProto:
    """Returns the unchecked graph with its metadata. The value named `LOGITS` precedes the final activation."""
    builder = _GraphBuilder(model)
    builder.add_activation(builder.add_network(builder.add_normalization(INPUT)), model.task)
    image_size = get_fixed_input_size(model) or ("slices", "height", "width")[-model.genome.spatial_rank :]
    output_size = image_size if model.task.segmentation else ()
    graph = helper.make_graph(
        builder.nodes,
        model.schema.task,
        [helper.make_tensor_value_info(INPUT, onnx.TensorProto.FLOAT, ("batch", *image_size, model.genome.channels))],
        [helper.make_tensor_value_info(OUTPUT, onnx.TensorProto.FLOAT, ("batch", *output_size, model.task.classes))],
        builder.constants,
    )
    proto = helper.make_model_gen_version(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="medsearch_jax",
        producer_version=importlib.metadata.version("medsearch_jax"),
    )
    helper.set_model_props(proto, {key: json.dumps(value) for key, value in build_metadata(model).items()})
    return proto


class _GraphBuilder:
    """Collects operators. It is the `OnnxGraph` that ops write to.

    A value is named after the genome node that produced it, plus a slash, which node names cannot contain.
    """

    def __init__(self, model: Model) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.spatial_rank = model.genome.spatial_rank
        self._model = model
        self._current_node: Node = model.genome.nodes[0]

    def add(self, op_type: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Appends an ONNX operator and returns its output. Arrays become constants."""
        name = f"{self._current_node.name}/{op_type}_{len(self.nodes)}"
        names = [x if isinstance(x, str) else self._add_constant(f"{name}/{i}", x) for i, x in enumerate(inputs)]
        self.nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def crop(self, value: str) -> str:
        """Crops a value to ceil(image / strides), computed from the shape of the graph's input."""
        strides = np.array(self._model.genome.specs[self._current_node.name].strides, np.int64)
        image_size = self.add("Shape", INPUT, start=1, end=1 + self.spatial_rank)
        if strides.max() > 1:
            image_size = self.add("Div", self.add("Add", image_size, strides - 1), strides)
        axes = np.arange(2, 2 + self.spatial_rank, dtype=np.int64)
        return self.add("Slice", value, np.zeros_like(axes), image_size, axes)

    def input_size(self) -> Size:
        """Returns the size of the current node's first input. Known for classifiers only."""
        size = get_fixed_input_size(self._model)
        if size is None:
            raise NotImplementedError
        return self._model.genome.specs[self._current_node.inputs[0]].size(size)

    def add_normalization(self, pixels: str) -> str:
        """Adds the fixed intensity normalization, and transposes to ONNX's channels-first layout."""
        # `Clip` takes only scalar bounds, and ours are per channel.
        for op_type, row in zip(("Max", "Min", "Sub", "Div"), get_normalization_stats(self._model.schema), strict=True):
            pixels = self.add(op_type, pixels, row)
        return self.add("Transpose", pixels, perm=[0, self.spatial_rank + 1, *range(1, self.spatial_rank + 1)])

    def add_network(self, image: str) -> str:
        """Calls each op's `onnx` method, and returns the logits with channels last."""
        genome, variables = self._model.genome, jax.device_get(self._model.variables)
        values = {genome.nodes[0].name: image}
        for node in genome.nodes[1:]:
            self._current_node = node
            try:
                values[node.name] = node.op.onnx(
                    self, get_node_weights(variables, node.name), [values[name] for name in node.inputs]
                )
            except NotImplementedError:
                raise UserError(
                    f"Node {node.name!r} ({type(node.op).__name__}) has no ONNX form. Give its class an `onnx` "
                    "method; in a segmentation network, one that works at any image size."
                ) from None
        logits = values[self._current_node.name]
        if genome.output.scale:
            return self._add_named_output(
                self.add("Transpose", logits, perm=[0, *range(2, self.spatial_rank + 2), 1]), LOGITS
            )
        return self._add_named_output(self.add("Flatten", logits), LOGITS)

    def add_activation(self, logits: str, task: Task) -> str:
        """Adds the equivalent of `Task.probabilities`."""
        probabilities = self.add("Sigmoid" if task.sigmoid else "Softmax", logits)
        if task.outputs < task.classes:
            complement = self.add("Sub", np.ones((), np.float32), probabilities)
            probabilities = self.add("Concat", complement, probabilities, axis=-1)
        return self._add_named_output(probabilities, OUTPUT)

    def _add_named_output(self, value: str, name: str) -> str:
        self.nodes.append(helper.make_node("Identity", [value], [name], name))
        return name

    def _add_constant(self, name: str, array: np.ndarray) -> str:
        array = np.asarray(array)
        self.constants.append(numpy_helper.from_array(array.astype("f4") if array.dtype.kind == "f" else array, name))
        return name
