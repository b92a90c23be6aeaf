"""The four figures as one picture."""

from itertools import cycle

from matplotlib.figure import Figure

from .contenders import PEERS

_PANELS = [
    ("on_time", 1, "Tasks answered on time (more is better)", 0),
    ("missed", 100, "Protected tasks missed, % (less is better)", 1),
    ("waste", 100, "Busy time wasted on runs that started too late, % (less is better)", 1),
    ("no", 1, "Seconds until a caller hears no (less is better)", 1),
]
# Grey for the simple limits, purple for Envoy, and oranges for HAProxy.
_PEER_COLOURS = dict(
    zip(PEERS, ["#d0d0d0", "#a0a0a0", "#686868", "#a584c9", "#f7d08a", "#eda24a", "#c8601c", "#7d3410"], strict=True)
)
_GATE_COLOURS = ["#0b62b0", "#4ba3e3", "#14917e", "#6cc9a8"]
_COMPACT_LEGEND = {"columnspacing": 1.0, "handlelength": 1.2, "handletextpad": 0.4}
# Its bars may run off the scale. Drawn in full, they would flatten all the others.
_CONTROL = "no-limit"


def plot(results, path, note=""):
    groups = [*results.workloads, "mean"]
    figure = Figure(figsize=(max(11.5, 0.19 * len(groups) * len(results.labels)), 10), layout="constrained")
    for axes, (field, scale, title, decimals) in zip(figure.subplots(len(_PANELS)), _PANELS, strict=True):
        values = {
            name: [getattr(each, field) * scale for each in (*results.figures(name).values(), results.mean(name))]
            for name in results.labels
        }
        _draw_bars(axes, values, results.labels, decimals)
        axes.axvspan(len(groups) - 1.5, len(groups) - 0.5, color="#f2f5f9", zorder=0)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.set_xticks(range(len(groups)), groups)
        axes.set_xlim(-0.5, len(groups) - 0.5)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=9, frameon=False, **_COMPACT_LEGEND
    )
    hatching = "A hatched bar is cut short: its label gives its value." if _CONTROL in results.labels else ""
    figure.supxlabel(f"{hatching}\n{note}".strip(), fontsize=9)
    figure.savefig(path, dpi=110)


def _draw_bars(axes, values, labels, decimals):
    scaled_to = [row for name, row in values.items() if name != _CONTROL] or values.values()
    top = 1.15 * max(map(max, scaled_to)) or 1
    width = 0.84 / len(values)
    gate_colours = cycle(_GATE_COLOURS)
    for index, (name, row) in enumerate(values.items()):
        is_gate = name not in PEERS
        colour = next(gate_colours) if is_gate else _PEER_COLOURS[name]
        places = [group - 0.42 + (index + 0.5) * width for group in range(len(row))]
        heights = [min(each, top) for each in row]
        bars = axes.bar(places, heights, width, label=labels[name], color=colour)
        cut = [place for place, each in zip(places, row, strict=True) if each > top]
        axes.bar(cut, top, width, fill=False, hatch="///", edgecolor="white", linewidth=0)
        texts = [f"{each:.{decimals}f}" for each in row]
        axes.bar_label(bars, texts, fontsize=8, fontweight="bold" if is_gate else "normal", rotation=90, padding=2)
    axes.set_ylim(0, 1.25 * top)
