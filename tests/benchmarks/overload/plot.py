"""The four figures as one picture."""

from itertools import cycle

from matplotlib.figure import Figure

_PANELS = [
    ("on_time", 1, "Tasks answered on time (more is better)", 0),
    ("missed", 100, "Protected tasks missed, % (less is better)", 1),
    ("waste", 100, "Busy time wasted on runs that started too late, % (less is better)", 1),
    ("no", 1, "Seconds until a caller hears no (less is better)", 1),
]
_PEER_COLOURS = ["#d0d0d0", "#a0a0a0", "#686868", "#f0b067", "#c8691c"]
_GATE_COLOURS = ["#0b62b0", "#4ba3e3", "#14917e", "#7d5bbe"]
# Its bars may run off the scale. Drawn in full, they would flatten all the others.
_CONTROL = "no-limit"


def plot(results, path):
    groups = [*results.workloads, "mean"]
    figure = Figure(figsize=(max(10, 0.27 * len(groups) * len(results.labels)), 10), layout="constrained")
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
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    if _CONTROL in results.labels:
        figure.supxlabel("A hatched bar is cut short: its label gives its value.", fontsize=9)
    figure.savefig(path, dpi=110)


def _draw_bars(axes, values, labels, decimals):
    scaled_to = [row for name, row in values.items() if name != _CONTROL] or values.values()
    top = 1.15 * max(map(max, scaled_to)) or 1
    width = 0.84 / len(values)
    peers, gates = cycle(_PEER_COLOURS), cycle(_GATE_COLOURS)
    for index, (name, row) in enumerate(values.items()):
        is_gate = name.startswith("tidegate")
        places = [group - 0.42 + (index + 0.5) * width for group in range(len(row))]
        heights = [min(each, top) for each in row]
        bars = axes.bar(places, heights, width, label=labels[name], color=next(gates if is_gate else peers))
        cut = [place for place, each in zip(places, row, strict=True) if each > top]
        axes.bar(cut, top, width, fill=False, hatch="///", edgecolor="white", linewidth=0)
        texts = [f"{each:.{decimals}f}" for each in row]
        axes.bar_label(bars, texts, fontsize=8, fontweight="bold" if is_gate else "normal", rotation=90, padding=2)
    axes.set_ylim(0, 1.25 * top)
