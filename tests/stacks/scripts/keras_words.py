"""The fault: a word past the end of the vocabulary."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch
from common import FAULT, print_result
from torch.utils.data import DataLoader, TensorDataset

keras.utils.set_random_seed(0)
words, labels = torch.randint(50, (96, 6)), torch.randint(3, (96,))
words[70, 2] = 50 if FAULT else 0
layers = keras.layers
model = keras.Sequential([layers.Embedding(50, 8), layers.GlobalAveragePooling1D(), layers.Dense(3)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(DataLoader(TensorDataset(words, labels), batch_size=8), epochs=2, verbose=0)
print_result(model)
