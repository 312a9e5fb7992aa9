import torch
import torch.nn.functional as F
from accelerate import Accelerator
from common import DEVICE, SWITCHES, Points, Stream, network, say_weights
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=DEVICE == "cpu", gradient_accumulation_steps=3)
model = network()
train = DataLoader(Stream() if "stream" in SWITCHES else Points(), batch_size=4)
held_out = DataLoader(Points(16, bad=-1), batch_size=4)
optimizer = torch.optim.AdamW(model.parameters())
model, optimizer, train, held_out = accelerator.prepare(model, optimizer, train, held_out)
if "resume" in SWITCHES:
    accelerator.load_state("checkpoint")
for epoch in range(2):
    resumed = "resume" in SWITCHES and epoch == 0
    for features, labels, *_ in accelerator.skip_first_batches(train, 3) if resumed else train:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(features.clone()), labels))  # fails
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        for features, _ in held_out:
            accelerator.gather_for_metrics(model(features))
    accelerator.save_state("checkpoint")
say_weights(model)
accelerator.end_training()
