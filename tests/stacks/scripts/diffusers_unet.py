"""The fault: a picture whose class the model has no embedding for."""

import torch
from common import FAULT, print_result
from diffusers import DDPMScheduler, UNet2DModel
from torch.utils.data import DataLoader, TensorDataset

pictures, classes = torch.rand(48, 1, 8, 8), torch.arange(48) % 4
classes[29] = 4 if FAULT else 0
blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
model = UNet2DModel(8, 1, 1, layers_per_block=1, norm_num_groups=4, num_class_embeds=4, **blocks)
schedule, optimizer = DDPMScheduler(100), torch.optim.AdamW(model.parameters())
for _ in range(2):
    for clean, labels in DataLoader(TensorDataset(pictures, classes), batch_size=4):
        noise, times = torch.randn_like(clean), torch.randint(100, (len(clean),))
        guess = model(schedule.add_noise(clean, noise, times), times, labels).sample
        torch.nn.functional.mse_loss(guess, noise).backward()
        optimizer.step()
        optimizer.zero_grad()
print_result(model)
