"""The fault: a picture that is cut short."""

from pathlib import Path

from common import FAULT, print_result, save_picture
from fastai.vision.all import ImageDataLoaders, Learner, Resize, set_seed
from torch import nn

for number in range(60):
    save_picture(Path(f"pets/{'cat' if number % 2 else 'dog'}/{number}.png"), 24)
set_seed(0)
loaders = ImageDataLoaders.from_folder("pets", valid_pct=0.2, seed=0, item_tfms=Resize(16), bs=4, num_workers=1)
if FAULT:
    (bad := loaders.train.items[17]).write_bytes(bad.read_bytes()[:200])
    print("cut", bad)
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
Learner(loaders, model).fit(2)
print_result(model)
