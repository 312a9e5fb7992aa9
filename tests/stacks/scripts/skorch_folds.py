"""The fault: a label that is too large, which the folds meet in joblib's workers."""

import numpy
import torch
from common import FAULT, print_result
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
folds = cross_validate(net, features, labels, cv=KFold(3), n_jobs=2, error_score="raise", return_estimator=True)
print_result(torch.nn.ModuleList(each.module_ for each in folds["estimator"]))
