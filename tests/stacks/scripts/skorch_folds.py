"""The fault: a label that is too large, which the folds meet in joblib's workers."""

import numpy
import torch
from common import FAULT
from sklearn.model_selection import KFold, cross_validate
from skorch import NeuralNetClassifier


class Net(torch.nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(6, 3)


features, labels = numpy.random.rand(120, 6).astype("float32"), numpy.arange(120) % 3
labels[100] = 3 if FAULT else 0
net = NeuralNetClassifier(
    Net, criterion=torch.nn.CrossEntropyLoss, max_epochs=2, batch_size=8, train_split=None, verbose=0
)


def fingerprint(fitted, *_):
    return sum(weight.double().sum().item() for weight in fitted.module_.parameters())


folds = cross_validate(net, features, labels, cv=KFold(3), scoring=fingerprint, n_jobs=2, error_score="raise")
print("\nresult", *folds["test_score"])
