"""Right and wrong answers: how able is each student, and which question should come next?"""

import argparse

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

from skrating import RatingClassifier
from skrating.datasets import read_ratings
from skrating.model_selection import split_ratings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", help="student, question, mark; the top mark is right")
args = parser.parse_args()

if args.file:
    X, marks = read_ratings(args.file)
    X, is_right = X[["user", "item"]], marks == marks.max()
else:  # Each of 120 students answers 25 of 80 questions.
    rng = np.random.default_rng(0)
    ability, difficulty = rng.normal(size=120), rng.normal(size=80)
    student, question = np.repeat(range(120), 25), rng.random((120, 80)).argsort()[:, :25].ravel()
    X = pd.DataFrame({"user": student, "item": question})
    is_right = rng.random(len(X)) < expit(ability[student] - difficulty[question])

X_train, X_test, y_train, y_test = split_ratings(X, is_right)
model = RatingClassifier().fit(X_train, y_train)
chance = model.predict_proba(X_test)[:, 1]
print(f"AUC {roc_auc_score(y_test, chance):.3f}, log loss {log_loss(y_test, chance):.3f}")

students = model.fit(X, is_right).estimator_.user_scores().sort_values("score")
print("The share of all questions that the weakest would get right:", students.head(), sep="\n")

weakest = students.index[0]
unseen = np.setdiff1d(X["item"], X["item"][X.user == weakest])
if len(unseen):
    chance = model.predict_proba(pd.DataFrame({"user": weakest, "item": unseen}))[:, 1]
    best = np.abs(chance - 0.5).argmin()  # An even chance tells most about the student.
    print(f"Next for student {weakest}: question {unseen[best]}, at {chance[best]:.0%}.")
