"""The fault: a label that is too large, in a stream that is shuffled and batched again after its workers."""

import numpy
import torch
import webdataset
from common import FAULT, print_result

with webdataset.ShardWriter("shard-%d.tar", maxcount=40, verbose=0) as shards:
    for number in range(160):
        label = 7 if FAULT and number == 101 else number % 3
        shards.write({"__key__": f"clip{number}", "npy": numpy.random.rand(8).astype("float32"), "cls": label})
data = webdataset.WebDataset("shard-{0..3}.tar", shardshuffle=False).decode().to_tuple("npy", "cls").batched(8)
loader = webdataset.WebLoader(data, batch_size=None, num_workers=2).unbatched().shuffle(16, seed=0).batched(8)
model = torch.nn.Linear(8, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    for features, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(features), labels).backward()
        optimizer.step()
print_result(model)
