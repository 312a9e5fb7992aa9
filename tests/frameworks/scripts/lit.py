import lightning
import torch
import torch.nn.functional as F
from common import DEVICE, SWITCHES, Points, Stream, network, say_weights
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch, _index):
        if "one_hot" in SWITCHES:
            F.one_hot(batch[1], self.network[-1].out_features)  # before the model
        return F.cross_entropy(self.network(batch[0].clone()), batch[1])  # fails

    def validation_step(self, batch, _index):
        self.log("loss", F.cross_entropy(self.network(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


ddp, model = "ddp" in SWITCHES, Classifier()
trainer = lightning.Trainer(
    accelerator=DEVICE,
    devices=2 if ddp else 1,
    strategy="ddp" if ddp else "auto",
    max_epochs=3,
    accumulate_grad_batches=2,
    callbacks=[ModelCheckpoint("checkpoints", "{epoch}", save_top_k=-1, enable_version_counter=False)],
    enable_progress_bar=False,
    enable_model_summary=False,
    logger=False,
    use_distributed_sampler=False,
)
points = Points()
sampler = range(trainer.global_rank, len(points), 2) if ddp else None
train = DataLoader(Stream() if "stream" in SWITCHES else points, batch_size=4, sampler=sampler)
checkpoint = "checkpoints/epoch=0.ckpt" if "resume" in SWITCHES else None
trainer.fit(model, train, DataLoader(Points(16, bad=-1), batch_size=4), ckpt_path=checkpoint)
say_weights(model)
