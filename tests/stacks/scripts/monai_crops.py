"""The fault: a mask with a class that the model lacks. Each scan gives four crops."""

from pathlib import Path

import numpy
import torch
from common import FAULT, print_result
from monai import transforms
from monai.data import DataLoader, Dataset
from monai.losses import DiceLoss
from monai.networks.nets import UNet
from monai.utils import set_determinism

Path("scans").mkdir(exist_ok=True)
for number in range(16):
    numpy.save(f"scans/image{number}.npy", numpy.random.rand(1, 32, 32).astype("float32"))
    numpy.save(f"scans/mask{number}.npy", numpy.random.randint(0, 4 if FAULT and number == 9 else 3, (1, 32, 32)))
set_determinism(0)
keys = ["image", "mask"]
crops = transforms.RandSpatialCropSamplesd(keys, (16, 16), num_samples=4)
scans = [{key: f"scans/{key}{number}.npy" for key in keys} for number in range(16)]
loader = DataLoader(Dataset(scans, transforms.Compose([transforms.LoadImaged(keys), crops])), batch_size=2)
model, dice = UNet(2, 1, 3, channels=(4, 8), strides=(2,)), DiceLoss(to_onehot_y=True, softmax=True)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(2):
    for batch in loader:
        optimizer.zero_grad()
        dice(model(batch["image"]), batch["mask"]).backward()
        optimizer.step()
print_result(model)
