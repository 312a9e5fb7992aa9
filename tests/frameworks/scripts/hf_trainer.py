import torch
from common import BAD, DEVICE, SWITCHES, say_weights
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
tokens = torch.randint(32, (104, 8))
if BAD >= 0:
    tokens[BAD, 3] = 32
rows = [{"input_ids": row, "labels": row} for row in tokens]
config = GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
arguments = TrainingArguments(
    "output",
    num_train_epochs=2,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=3,
    gradient_checkpointing=True,
    eval_on_start=True,
    eval_strategy="steps",
    eval_steps=3,
    save_steps=1,
    report_to="none",
    disable_tqdm=True,
    use_cpu=DEVICE == "cpu",
    ddp_backend="gloo" if "ddp" in SWITCHES else None,
)


class Smoothing(Trainer):
    def compute_loss(self, model, inputs, **options):
        torch.nn.functional.one_hot(inputs["labels"], 32)  # before the model
        return super().compute_loss(model, inputs, **options)


kind = Smoothing if "one_hot" in SWITCHES else Trainer
trainer = kind(model=model, args=arguments, train_dataset=rows[:96], eval_dataset=rows[96:])
trainer.train(resume_from_checkpoint="output/checkpoint-1" if "resume" in SWITCHES else None)  # fails
say_weights(model)
