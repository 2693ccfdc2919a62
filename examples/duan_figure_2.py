"""Duan's Figure 2: test RMSE by epoch, for plain, biased and time-aware factorisation."""

import argparse

from skrating import BiasSVD, FunkSVD, TimeBiasSVD
from skrating.datasets import make_ratings, read_ratings
from skrating.model_selection import split_ratings
from skrating.plots import plot_history

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", help="a ratings file; the default is synthetic")
parser.add_argument("--split", default="latest", choices=["latest", "return", "future", "random"])
parser.add_argument("--reference", type=float, help="an RMSE to mark, such as Cinematch's 0.9514")
parser.add_argument("--output", default="duan_figure_2.png", help="the picture to write")
args = parser.parse_args()

X, y = read_ratings(args.file) if args.file else make_ratings(random_state=0)
X_train, X_test, y_train, y_test = split_ratings(X, y, by=args.split, random_state=0)

duans_effects = "item_bin", "user_drift", "user_day"
models = {"MF": FunkSVD(), "BMF": BiasSVD(), "TBMF": TimeBiasSVD(effects=duans_effects)}
for name, model in models.items():
    # Without early_stopping, the rows in X_val are only scored.
    model.set_params(random_state=0).fit(X_train, y_train, X_val=X_test, y_val=y_test)
    last = model.history_.iloc[-1]
    print(f"{name:<5} test RMSE {last.val_rmse:.4f} after {last.epoch:.0f} epochs")

ax = plot_history(models, reference=args.reference)
ax.set(ylabel="Test RMSE", title=f"The {args.split} split")
ax.figure.savefig(args.output, dpi=150)
print(f"Wrote {args.output}.")
