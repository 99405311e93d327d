"""A builder for ComfyUI workflow files."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from scripts.workflows import layout
from scripts.workflows.schema import Json, Link, get_default_values, get_inputs, get_widget_names


class Output(NamedTuple):
    """One output socket of a node. Passing it as another node's input creates a link."""

    node: Json
    slot: int


@dataclass(frozen=True)
class ModelFile:
    """A file that the user downloads from `url` to models/`directory`/`name`."""

    name: str
    directory: str
    url: str


class Graph:
    """Collects nodes and links, and validates them against `schemas` (/object_info)."""

    def __init__(self, schemas: Json) -> None:
        self._schemas = schemas
        self._nodes: list[Json] = []
        self._links: list[Link] = []
        self._panels: dict[int, layout.Panel] = {}
        self._model_files: list[ModelFile] = []

    def add_node(
        self, node_type: str, title: str = "", /, panel: layout.Panel | None = None, **inputs: Any
    ) -> list[Output]:
        """Add a node and return its outputs.

        Args:
            node_type: The node's id in the schemas.
            title: Default: the node's display name.
            panel: The node's group in the main row. Default: the row of internal nodes.
            **inputs: An `Output`, a `ModelFile` or a widget value by input name. An input that is
                omitted or None keeps its default, or is not connected.
        """
        schema = self._schemas[node_type]
        if unknown_names := inputs.keys() - get_inputs(schema["input"]).keys():
            raise KeyError(f"{node_type} has no input named {sorted(unknown_names)}.")
        node = self._create_node(node_type, title, panel)
        self._add_sockets(node, schema["input"], inputs)
        self._set_widget_values(node, schema["input"], inputs)
        for name, output_type in zip(schema["output_name"], schema["output"], strict=True):
            node["outputs"].append({"name": name, "type": output_type, "links": []})
        node["size"] = layout.compute_node_size(node, panel)
        return [Output(node, slot) for slot in range(len(node["outputs"]))]

    def add_combo_primitive(self, name: str, value: str) -> Output:
        """Add a drop-down that several nodes can share. This node exists only in the frontend."""
        node = self._create_node("PrimitiveNode", name, None)
        node["widgets_values"] = [value, "fixed", ""]
        node["outputs"] = [
            {"name": "COMBO", "type": "COMBO", "widget": {"name": name}, "links": []}
        ]
        node["size"] = layout.compute_node_size(node, None)
        return Output(node, 0)

    def build_workflow(self, note: str) -> Json:
        """Add the Markdown `note` as the first panel, lay out the nodes and return the workflow."""
        self._add_note(note)
        return {
            "last_node_id": len(self._nodes),
            "last_link_id": len(self._links),
            "nodes": self._nodes,
            "links": self._links,
            **layout.arrange_nodes(self._nodes, self._links, self._panels),
            "config": {},
            "version": 0.4,
        }

    def _add_note(self, text: str) -> None:
        if self._model_files:
            text += "\n\n**Files**\n\n" + "\n".join(
                f"- [{file.name}]({file.url}) in `models/{file.directory}`"
                for file in self._model_files
            )
        shares_panel = "Read me" in self._panels.values()
        node = self._create_node("MarkdownNote", "Read me", "Read me")
        node |= {
            "widgets_values": [text],
            "color": "#432",
            "bgcolor": "#653",
            "properties": {"tfdsr_large_text": True},
        }
        width, height = layout.compute_node_size(node, "Read me")
        node["size"] = [width, layout.SHORT_NOTE_HEIGHT if shares_panel else height]

    def _create_node(self, node_type: str, title: str, panel: layout.Panel | None) -> Json:
        node_id = len(self._nodes) + 1
        node: Json = {"id": node_id, "type": node_type, "flags": {}, "order": node_id, "mode": 0}
        node |= {"inputs": [], "outputs": [], "properties": {"Node name for S&R": node_type}}
        if title:
            node["title"] = title
        if panel:
            self._panels[node_id] = panel
        self._nodes.append(node)
        return node

    def _add_sockets(self, node: Json, input_schema: Json, inputs: Json) -> None:
        """Add the ordinary sockets, then one for each connected widget, as the frontend does."""
        widget_names = get_widget_names(input_schema)
        widget_sockets: list[Json] = []
        for name, (input_type, _) in get_inputs(input_schema).items():
            if name not in widget_names:
                self._add_socket(node, {"name": name, "type": input_type}, inputs.get(name))
            elif isinstance(inputs.get(name), Output):
                widget_sockets.append(
                    {
                        "name": name,
                        "type": input_type if isinstance(input_type, str) else "COMBO",
                        "widget": {"name": name},
                        layout.WIDGET_INDEX_KEY: widget_names.index(name),
                    }
                )
        for socket in widget_sockets:
            self._add_socket(node, socket, inputs[socket["name"]])

    def _add_socket(self, node: Json, socket: Json, source: Output | None) -> None:
        link_id = None
        if source:
            output = source.node["outputs"][source.slot]
            if socket["type"] not in ("*", output["type"]):
                raise TypeError(
                    f"Input {socket['name']} of {node['type']} must be {socket['type']}, "
                    f"got {output['type']}."
                )
            link_id = len(self._links) + 1
            output["links"].append(link_id)
            slot = len(node["inputs"])
            self._links.append(
                Link(link_id, source.node["id"], source.slot, node["id"], slot, output["type"])
            )
        node["inputs"].append({**socket, "link": link_id})

    def _set_widget_values(self, node: Json, input_schema: Json, inputs: Json) -> None:
        values = get_default_values(input_schema)
        for name in values:
            value = inputs.get(name)
            if isinstance(value, ModelFile):
                values[name] = value.name
                node["properties"]["models"] = [asdict(value)]
                self._model_files.append(value)
            elif value is not None and not isinstance(value, Output):
                values[name] = value
        node["widgets_values"] = [
            values[name] if name else "fixed" for name in get_widget_names(input_schema)
        ]
