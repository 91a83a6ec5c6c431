"""A map of a model: its module tree, sized by bytes or by work, and coloured by what rounding does to each part."""

import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from numstab_core.base.phrases import counted, size_text
from numstab_core.charts.parts.shades import CALM_UNDER_TEXT, shades_of
from numstab_core.charts.parts.style import finish, plain
from numstab_core.results.showing.groups import harm_words, harms_of
from numstab_core.results.showing.shown_measures import Measure
from numstab_core.results.vocabulary import Verdict

MOST_LEAVES = 1500  # the worst so many are drawn, and the others are pooled in their modules
_LEAST_AREA = 0.03  # of the map, for each of the worst parts in trouble, so that a small culprit can be seen
_MOST_ENLARGED = 5
_LEAST_HARM = 0.0005  # that would not read as 0.0%
_LEVELS_SHOWN = 4
_ROW = "row "  # in the id of a tile, before the label of its row in the table
_SEGMENT = re.compile(r"[^./]+(?:\.\d+(?=[./]|$))?")  # a number stays with the name before it, as in "layers.3"

Path = tuple[str, ...]


@dataclass
class MapNode:
    """A module with all that is in it, or one tensor or op."""

    label: str
    parent: Path | None
    area: float = 0.0
    size: int = 0  # in bytes, or for ops, in values computed
    harm: float = 0.0  # as a part of all
    rank: int = 0  # of its worst verdict
    badness: float = -np.inf  # and value, of its worst row
    value: float = np.nan
    line: str = ""  # in the model's source
    row: int | None = None  # the label of its row in the table, if it is one tensor or op
    children: set[Path] = field(default_factory=set)


def map_nodes(rows: pd.DataFrame, measure: Measure, root: str) -> dict[Path, MapNode]:
    """Build the tree of one format's rows, by each node's path. An op that runs many times is one leaf."""
    leaves = _leaves(rows, measure)
    nodes: dict[Path, MapNode] = {(): MapNode(root, None)}
    drawn_paths: set[Path] = set()
    for index, leaf in enumerate(leaves.to_dict("records")):
        path = leaf["path"]
        if index < MOST_LEAVES:
            drawn_paths.update(path[:depth] for depth in range(len(path)))
        else:
            depth = max(depth for depth in range(len(path)) if path[:depth] in drawn_paths)
            path = (*path[:depth], "…")
        for depth in range(len(path) + 1):
            if path[:depth] not in nodes:
                nodes[path[:depth]] = MapNode(path[depth - 1].partition("\n")[0], parent=path[: depth - 1])
                nodes[path[: depth - 1]].children.add(path[:depth])
            node = nodes[path[:depth]]
            node.area += leaf["area"]
            node.size += leaf["size"]
            node.harm += leaf["harm"]
            node.rank = max(node.rank, leaf["rank"])
            if leaf["badness"] >= node.badness:
                node.badness, node.value = leaf["badness"], leaf["value"]
        if index < MOST_LEAVES:
            nodes[path].line, nodes[path].row = leaf["line"], leaf["row"]
    return _without_lone_children(nodes)


def _is_a_trace(rows: pd.DataFrame) -> bool:
    return bool((rows["recipe"] != "").any())


def _is_sized_by_bytes(rows: pd.DataFrame) -> bool:
    return bool(rows["bytes_before"].any())


def _leaves(rows: pd.DataFrame, measure: Measure) -> pd.DataFrame:
    """A row for each tensor or op, the worst first."""
    harms = harms_of(rows)
    ranks = pd.Series(pd.Index(list(Verdict)).get_indexer(pd.Index(rows["verdict"])), rows.index)
    if _is_a_trace(rows):
        keys = rows["module"] + "\0" + rows["op"] + "\n" + rows["line"]
        only_receives_nan = (rows["mismatched"] > 0) & rows["bits_in"].isna() & ~(harms > 0)
        ranks = ranks.mask(only_receives_nan, 0)
    else:
        keys = rows["name"]
    frame = pd.DataFrame(
        {
            "key": keys,
            "row": rows.index,
            "line": rows["line"],
            "size": rows["bytes_before" if _is_sized_by_bytes(rows) else "count"],
            "harm": harms / (harms.sum() or 1),
            "rank": ranks,
            "badness": measure.badness(rows),
            "value": measure.of(rows),
        }
    )
    totals = frame.groupby("key", sort=False)[["size", "harm"]].transform("sum")
    frame = frame.assign(size=totals["size"], harm=totals["harm"])
    if measure.key == "share":
        frame = frame.assign(badness=frame["harm"], value=frame["harm"])
    leaves = frame.sort_values(["rank", "badness"], ascending=False, kind="stable").drop_duplicates("key")
    is_enlarged = (leaves["rank"] > 0) & (np.arange(len(leaves)) < _MOST_ENLARGED)
    areas = leaves["size"].clip(lower=1) / max(leaves["size"].sum(), 1)
    return leaves.assign(path=leaves["key"].map(_path_of), area=areas.mask(is_enlarged, areas.clip(lower=_LEAST_AREA)))


def _path_of(key: str) -> Path:
    """A leaf's path. Its own segment ends in a line break, and so is never taken for a module of the same name."""
    module, is_op, op = key.partition("\0")
    segments = _SEGMENT.findall(module)
    if is_op:
        is_named_for_its_op = bool(segments) and segments[-1].startswith(op.partition("\n")[0]) and "/" in module
        return (*segments[:-1], f"{segments[-1]}\n") if is_named_for_its_op else (*segments, op)
    return (*segments[:-1], f"{segments[-1] if segments else key}\n{key}")


def _without_lone_children(nodes: dict[Path, MapNode]) -> dict[Path, MapNode]:
    """Merge each module that holds only one thing with that thing."""
    for path, node in list(nodes.items()):  # a parent always comes before its children
        if len(node.children) == 1 and len(nodes) > 2:
            child = nodes[next(iter(node.children))]
            child.label = node.label if node.parent is None else f"{node.label}.{child.label}"
            child.parent = node.parent
            del nodes[path]
    return nodes


def model_map(rows: pd.DataFrame, measure: Measure, root: str) -> go.Figure:
    """Draw one format's rows. A click on a module opens it."""
    nodes = map_nodes(rows, measure, root)
    ids = {
        path: str(number) if node.row is None else f"{_ROW}{node.row}"
        for number, (path, node) in enumerate(nodes.items())
    }
    verdicts = pd.Series([list(Verdict)[node.rank].value for node in nodes.values()])
    values = pd.Series([node.value for node in nodes.values()], dtype=float)
    by_bytes, of_what = _is_sized_by_bytes(rows), harm_words(rows)

    def details(node: MapNode, verdict: str) -> list[str]:
        lines = [plain(node.line)] if node.line else []
        if verdict != Verdict.SAFE:
            lines.append(verdict)
        if measure.key != "share":
            at_worst = ", at worst" if node.children else ""
            lines.append(f"{measure.label}{at_worst}: {measure.text(node.value)}")
        lines.append(f"{node.harm:.1%} of {of_what}")
        return [*lines, size_text(node.size) if by_bytes else counted(node.size, "value")]

    texts = ["<br>".join(details(node, verdict)) for node, verdict in zip(nodes.values(), verdicts, strict=True)]
    treemap = go.Treemap(
        ids=list(ids.values()),
        parents=["" if node.parent is None else ids[node.parent] for node in nodes.values()],
        labels=[plain(node.label, 60) for node in nodes.values()],
        values=[0 if node.children else node.area for node in nodes.values()],
        text=list(map(_text_in_tile, nodes.values())),
        texttemplate="<b>%{label}</b><br>%{text}",
        hovertext=texts,
        hovertemplate="<b>%{label}</b><br>%{hovertext}<extra></extra>",
        textfont={"color": "black", "size": 12},
        marker={
            "colors": shades_of(values, verdicts, measure, CALM_UNDER_TEXT).colours,
            "line": {"color": "white", "width": 1},
            "pad": {"t": 20, "l": 3, "r": 3, "b": 3},
        },
        maxdepth=_LEVELS_SHOWN,
        pathbar={"textfont": {"color": "black"}},
    )
    figure = finish(go.Figure(treemap), 430)
    return figure.update_layout(margin={"t": 24, "l": 0, "r": 0, "b": 0}, uniformtext={"minsize": 9, "mode": "hide"})


def row_of_tile(tile_id: str) -> int | None:
    """The label of the row that a clicked tile shows, or None for a module."""
    return int(tile_id.removeprefix(_ROW)) if tile_id.startswith(_ROW) else None


def _text_in_tile(node: MapNode) -> str:
    lines = [f"{node.harm:.1%} of the error"] if node.harm >= _LEAST_HARM else []
    return "<br>".join([*lines, plain(node.line)] if node.line else lines)


def map_caption(rows: pd.DataFrame) -> str:
    size = "bytes" if _is_sized_by_bytes(rows) else "values computed"
    return (
        f"Area is {size}, though a small part in trouble is enlarged. Each module has the colour of its worst part: "
        "blue is safe, and darker is worse; orange is risky, and red unsafe. Click a module to open it."
    )
