"""Node positions: a main row of panels that fits a laptop screen, and internal nodes below it.

A link that would pass behind a node is rerouted through the vertical gutters between columns and
a horizontal lane between the two rows.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Literal, NamedTuple, get_args

from scripts.workflows.schema import Json, Link

Panel = Literal["Read me", "Input", "Controls", "Work", "Comparison", "Result"]
# On a connected widget's socket: the widget's index. `arrange_nodes` reads and removes it.
WIDGET_INDEX_KEY = "widget_index"
SHORT_NOTE_HEIGHT = 420  # leaves room for Picture below the note

_MAIN_ROW = 0
_INTERNAL_ROW = 1
_NODE_WIDTHS: dict[Panel | None, int] = {
    "Read me": 340,
    "Input": 280,
    "Controls": 310,
    "Work": 440,
    "Result": 440,
    "Comparison": 530,
    None: 260,
}
_GROUP_COLORS = {
    "Controls": "#8d6a2f",
    "Work": "#8d6a2f",
    "Result": "#4d7a52",
    "Comparison": "#4d7a52",
}
_NODE_TITLE_HEIGHT = 30
_NODE_PADDING = 16
_SOCKET_HEIGHT = 20
_WIDGET_HEIGHT = 24
_NODE_GAP = 14
_INTERNAL_COLUMN_GAP = 30
_GROUP_MARGIN = 8
_GROUP_TITLE_HEIGHT = 40
_TRACK_SPACING = 9
_GUTTER_MARGIN = 22
_LANE_MARGIN = 40
# First in their columns: the note, and the nodes with the main sliders.
_TOP_NODE_TYPES = ("MarkdownNote", "TFDSRFinish", "TFDSRGuide")
# The height below a node's widgets, for a preview or for text.
_EXTRA_HEIGHT = {
    "CLIPTextEncode": 50,
    "MarkdownNote": 700,
    "PreviewImage": 560,
    "SaveImage": 440,
    "TFDSRFinish": 80,
    "TFDSRFrequencyAnalyzer": 480,
    "TFDSRGuide": 80,
    "TFDSRModelPatch": 80,
    "TFDSRSamplePhoto": 260,
    "TFDSRSpectrumReport": 620,
    "TFDSRTimestepController": 270,
    "TFDSRTrainAPEM": 420,
    "TFDSRTuner": 480,
    "TFDSRUpscale": 80,
}


class _Column(NamedTuple):
    row: int
    position: int


class _Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int


def compute_node_size(node: Json, panel: Panel | None) -> list[int]:
    """Return [width, height] in canvas pixels. `panel` is None for an internal node."""
    height = (
        _NODE_PADDING
        + _SOCKET_HEIGHT * _count_socket_rows(node)
        + _WIDGET_HEIGHT * len(node["widgets_values"])
        + _EXTRA_HEIGHT.get(node["type"], 0)
    )
    return [_NODE_WIDTHS[panel], height]


def arrange_nodes(nodes: list[Json], links: list[Link], panels: dict[int, Panel]) -> Json:
    """Set each node's "pos" in place, and return the workflow's "groups" and "extra" entries.

    Args:
        nodes: In topological order, with ids from 1.
        links: Every link between `nodes`.
        panels: The panel of each node in the main row, by node id.
    """
    used_panels = [panel for panel in get_args(Panel) if panel in panels.values()]
    columns = {
        node_id: _Column(_MAIN_ROW, used_panels.index(panel)) for node_id, panel in panels.items()
    }
    for node_id, depth in _compute_internal_depths(nodes, links, panels).items():
        columns[node_id] = _Column(_INTERNAL_ROW, depth)
    router = _LinkRouter(links, columns)

    boxes = _arrange_row(_MAIN_ROW, 0, nodes, router)
    groups = [_make_group(panel, box) for panel, box in zip(used_panels, boxes, strict=True)]
    right, bottom = _get_bottom_right(boxes)
    main_row_bounds = _Box(-_GROUP_MARGIN, 0, right + _GROUP_MARGIN, bottom)

    lanes_top = bottom + _LANE_MARGIN
    top = lanes_top + _TRACK_SPACING * len(router.lanes) + _LANE_MARGIN
    if internal_boxes := _arrange_row(_INTERNAL_ROW, top, nodes, router):
        right, bottom = _get_bottom_right(internal_boxes)
        groups.append(_make_group("Internal nodes", _Box(0, top, right, bottom - top)))

    reroutes = router.build_reroutes(nodes, lanes_top)
    for node in nodes:
        for socket in node["inputs"]:
            socket.pop(WIDGET_INDEX_KEY, None)
    view = {"scale": 0.65, "offset": [120, 150]}
    return {
        "groups": [{"id": group_id, **group} for group_id, group in enumerate(groups, start=1)],
        "extra": {"ds": view, "tfdsr_front": main_row_bounds, **reroutes},
    }


class _LinkRouter:
    """Routes the links that do not end in the next column.

    Each output with such links gets one lane, and one track in each gutter that it uses. A gutter
    is identified by the column to its right.
    """

    def __init__(self, links: list[Link], columns: dict[int, _Column]) -> None:
        self.columns = columns
        self._routed_links = [
            link for link in links if columns[link.target_id] != self._get_exit_gutter(link)
        ]
        self.lanes = list(dict.fromkeys(link.source for link in self._routed_links))
        self.gutter_x: dict[_Column, int] = {}  # set by _arrange_row
        self.tracks: dict[_Column, list[tuple[int, int]]] = defaultdict(list)
        for link in self._routed_links:
            for gutter in (self._get_exit_gutter(link), columns[link.target_id]):
                if link.source not in self.tracks[gutter]:
                    self.tracks[gutter].append(link.source)

    def build_reroutes(self, nodes: list[Json], lanes_top: int) -> Json:
        """Links from one output share the reroute points of their paths' common prefix."""
        reroutes: dict[tuple[Any, ...], Json] = {}
        link_extensions = []
        for link in self._routed_links:
            path = self._compute_path(link, nodes, lanes_top)
            parent: Json = {}
            for length, point in enumerate(path, start=1):
                reroute = reroutes.setdefault(
                    (link.source, *path[:length]),
                    {"id": len(reroutes) + 1, **parent, "pos": list(point), "linkIds": []},
                )
                reroute["linkIds"].append(link.id)
                parent = {"parentId": reroute["id"]}
            link_extensions.append({"id": link.id, **parent})
        return {"reroutes": list(reroutes.values()), "linkExtensions": link_extensions}

    def _compute_path(self, link: Link, nodes: list[Json], lanes_top: int) -> list[tuple[int, int]]:
        source_x, target_x = (
            self.gutter_x[gutter] + _TRACK_SPACING * self.tracks[gutter].index(link.source)
            for gutter in (self._get_exit_gutter(link), self.columns[link.target_id])
        )
        source_y = _get_socket_y(nodes[link.source_id - 1], link.source_slot)
        target_y = _get_input_y(nodes[link.target_id - 1], link.target_slot)
        lane_y = lanes_top + _TRACK_SPACING * self.lanes.index(link.source)
        return [(source_x, source_y), (source_x, lane_y), (target_x, lane_y), (target_x, target_y)]

    def _get_exit_gutter(self, link: Link) -> _Column:
        row, position = self.columns[link.source_id]
        return _Column(row, position + 1)


def _arrange_row(row: int, top: int, nodes: list[Json], router: _LinkRouter) -> list[_Box]:
    """Stack each column's nodes to the right of its gutter, and return the columns' bounds."""
    left = 0
    boxes = []
    for column in sorted({column for column in router.columns.values() if column.row == row}):
        router.gutter_x[column] = left + _GUTTER_MARGIN
        left += _TRACK_SPACING * len(router.tracks[column])
        if column != _Column(_MAIN_ROW, 0):
            left += 2 * _GUTTER_MARGIN
        if row == _INTERNAL_ROW:
            left += _INTERNAL_COLUMN_GAP
        column_nodes = [node for node in nodes if router.columns[node["id"]] == column]
        y = top + _GROUP_TITLE_HEIGHT
        for node in sorted(column_nodes, key=lambda node: node["type"] not in _TOP_NODE_TYPES):
            node["pos"] = [left, y + _NODE_TITLE_HEIGHT]
            y += _NODE_TITLE_HEIGHT + node["size"][1] + _NODE_GAP
        width = max(node["size"][0] for node in column_nodes)
        boxes.append(_Box(left - _GROUP_MARGIN, top, width + 2 * _GROUP_MARGIN, y - top))
        left += width
    router.gutter_x[_Column(row, len(boxes))] = left + _GUTTER_MARGIN
    return boxes


def _get_bottom_right(boxes: list[_Box]) -> tuple[int, int]:
    return max(box.left + box.width for box in boxes), max(box.top + box.height for box in boxes)


def _compute_internal_depths(
    nodes: list[Json], links: list[Link], panels: dict[int, Panel]
) -> dict[int, int]:
    """Return each internal node's column by node id: the last one before its consumers."""
    # The number of internal nodes on the longest path from each node, itself included.
    path_lengths: dict[int, int] = {}
    for node in reversed(nodes):
        consumer_ids = [link.target_id for link in links if link.source_id == node["id"]]
        length = max((path_lengths[node_id] for node_id in consumer_ids), default=0)
        path_lengths[node["id"]] = length if node["id"] in panels else length + 1
    max_length = max(path_lengths.values())
    return {
        node_id: max_length - length
        for node_id, length in path_lengths.items()
        if node_id not in panels
    }


def _count_socket_rows(node: Json) -> int:
    return max(sum("widget" not in socket for socket in node["inputs"]), len(node["outputs"]))


def _get_socket_y(node: Json, slot: int) -> int:
    return int(node["pos"][1] + 14 + _SOCKET_HEIGHT * slot)


def _get_input_y(node: Json, slot: int) -> int:
    socket = node["inputs"][slot]
    if "widget" not in socket:
        return _get_socket_y(node, slot)
    widgets_top = node["pos"][1] + _NODE_PADDING + _SOCKET_HEIGHT * _count_socket_rows(node)
    return int(widgets_top + _WIDGET_HEIGHT * socket[WIDGET_INDEX_KEY])


def _make_group(title: str, bounds: _Box) -> Json:
    return {
        "title": title,
        "bounding": bounds,
        "color": _GROUP_COLORS.get(title, "#3f789e"),
        "font_size": 22,
        "flags": {},
    }
