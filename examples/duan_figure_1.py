"""Duan's Figure 1: the mean rating over time, of all ratings or of both parts of a split."""

import argparse

import matplotlib.pyplot as plt

from skrating.datasets import make_ratings, read_ratings
from skrating.model_selection import split_ratings
from skrating.plots import plot_mean_rating

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", help="a ratings file; the default is synthetic")
parser.add_argument("--split", choices=["latest", "return", "future", "random"])
parser.add_argument("--reference", type=float, help="a rating to mark with a line")
parser.add_argument("--output", default="duan_figure_1.png", help="the picture to write")
args = parser.parse_args()

X, y = read_ratings(args.file) if args.file else make_ratings(random_state=0)

parts = {"All ratings": (X, y)}
if args.split:
    X_train, X_test, y_train, y_test = split_ratings(X, y, by=args.split, random_state=0)
    parts = {"Training ratings": (X_train, y_train), "Test ratings": (X_test, y_test)}

figure, axes = plt.subplots(
    len(parts),
    sharex=True,
    sharey=True,
    squeeze=False,
    figsize=(8, 2 + 2 * len(parts)),
    layout="constrained",
)
for ax, (title, (table, ratings)) in zip(axes.flat, parts.items(), strict=True):
    plot_mean_rating(table, ratings, ax=ax).set_title(title)
    if args.reference is not None:
        ax.axhline(args.reference, color="black", linestyle=":", label="Reference")
        ax.legend()
    print(f"{title} have a mean of {ratings.mean():.3f}.")
figure.savefig(args.output, dpi=150)
print(f"Wrote {args.output}.")
