"""The four figures as one picture."""

from itertools import cycle

from matplotlib.figure import Figure

_PANELS = [
    ("on_time", 1, "Tasks answered on time (more is better)", "{:.0f}"),
    ("missed", 100, "Protected tasks missed, % (less is better)", "{:.0f}"),
    ("waste", 100, "Busy time wasted on runs that started too late, % (less is better)", "{:.1f}"),
    ("no", 1, "Seconds until a caller hears no (less is better)", "{:.1f}"),
]
_PEER_COLOURS = ["#d0d0d0", "#a0a0a0", "#686868", "#f0b067", "#c8691c"]
_GATE_COLOURS = ["#0b62b0", "#4ba3e3", "#14917e", "#7d5bbe"]


def plot(results, path):
    groups = [*results.workloads, "mean"]
    width = 0.84 / len(results.labels)
    figure = Figure(figsize=(max(8, 0.27 * len(groups) * len(results.labels)), 10), layout="constrained")
    for axes, (field, scale, title, number) in zip(figure.subplots(len(_PANELS)), _PANELS, strict=True):
        peers, gates = cycle(_PEER_COLOURS), cycle(_GATE_COLOURS)
        for index, (contender, label) in enumerate(results.labels.items()):
            is_gate = contender.startswith("tidegate")
            rows = [*results.figures(contender).values(), results.mean(contender)]
            heights = [getattr(each, field) * scale for each in rows]
            places = [group - 0.42 + (index + 0.5) * width for group in range(len(groups))]
            bars = axes.bar(places, heights, width, label=label, color=next(gates if is_gate else peers))
            weight = "bold" if is_gate else "normal"
            axes.bar_label(bars, fmt=number, fontsize=8, fontweight=weight, rotation=90, padding=2)
        axes.axvspan(len(groups) - 1.5, len(groups) - 0.5, color="#f2f5f9", zorder=0)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.set_xticks(range(len(groups)), groups)
        axes.set_xlim(-0.5, len(groups) - 0.5)
        axes.margins(y=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(path, dpi=110)
