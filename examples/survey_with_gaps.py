"""Fill the gaps in a survey, and estimate each question's mean as if everyone had answered."""

import argparse

import numpy as np
import pandas as pd

from skrating import BayesianMF
from skrating.datasets import from_matrix, read_ratings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", help="respondent, question, answer; by default synthetic")
args = parser.parse_args()

if args.file:
    X, y = read_ratings(args.file)
    survey = X.assign(answer=y).pivot_table("answer", "user", "item")
else:  # Those who answer the first six questions unhappily tend to skip the last six.
    rng = np.random.default_rng(0)
    feeling = rng.normal(3, 0.9, (300, 1)) + rng.normal(0, 0.4, 12) + rng.normal(0, 0.6, (300, 12))
    complete = pd.DataFrame(feeling.round().clip(1, 5)).add_prefix("q")
    is_unhappy = complete.iloc[:, :6].mean(axis=1).to_numpy() < 3
    survey = complete.mask(rng.random((300, 12)) < 0.7 * np.outer(is_unhappy, np.arange(12) >= 6))

model = BayesianMF(random_state=0).fit(*from_matrix(survey))
cells = pd.MultiIndex.from_product([survey.index, survey.columns], names=["user", "item"])
predicted = model.predict(cells.to_frame()).reshape(survey.shape)
filled = survey.where(survey.notna(), predicted)
print(f"Filled {survey.isna().to_numpy().sum():,} gaps:", filled.iloc[:5, -6:].round(1), sep="\n")

questions = model.item_scores().assign(of_answers=survey.mean())
if not args.file:
    questions["without_gaps"] = complete.mean()
print("The mean of each question:", questions.tail(12).round(2), sep="\n")
