"""Fine-tunes distilgpt2 after adding a pad token, and forgets to resize the embedding.

    lastgood run -- python examples/finetune_added_token.py

Only one sentence is short enough to be padded, so training goes well until its turn comes. The report names the
token id 50257, the table's 50257 rows and sample 13. Pass --resize to train with the fix.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

MODEL, LENGTH = "distilbert/distilgpt2", 8
SENTENCES = [
    "The ferry leaves the north pier at seven every morning.",
    "Fog held the fishing boats in the harbour until noon.",
    "The lighthouse keeper painted the stairs twice that year.",
    "A cold wind turned the rain to sleet over the bay.",
    "Gulls followed the trawler all the way back to port.",
    "The tide went out further than anyone could remember.",
    "Two children sold lemonade beside the old customs house.",
    "The pilot climbed the ladder with a torch in her teeth.",
    "Nets were spread to dry along the whole sea wall.",
    "The baker opens early for the crews of the night boats.",
    "Someone had chalked the depth of the channel on the door.",
    "The storm took the roof off the shed behind the chapel.",
    "By evening the water was as flat as a table.",
    "All aboard.",
    "The last bus waits for the ferry when it is late.",
    "Nobody locks a bicycle on this side of the island.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--resize", action="store_true", help="give the new token a row in the embedding")
    options = parser.parse_args()

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    if options.resize:
        model.resize_token_embeddings(len(tokenizer))
    for block in model.transformer.h[:-1]:  # the last block alone is trained, which a laptop's CPU can do
        block.requires_grad_(False)
    model.transformer.wte.requires_grad_(False)
    model.transformer.wpe.requires_grad_(False)

    encoded = tokenizer(SENTENCES, padding="max_length", truncation=True, max_length=LENGTH, return_tensors="pt")
    samples = [
        {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
        for ids, mask in zip(encoded["input_ids"], encoded["attention_mask"], strict=True)
    ]
    arguments = TrainingArguments(
        output_dir="finetuned",
        num_train_epochs=1,
        per_device_train_batch_size=2,
        save_strategy="no",
        report_to="none",
        use_cpu=not torch.cuda.is_available(),
    )
    Trainer(model=model, args=arguments, train_dataset=samples).train()


if __name__ == "__main__":
    main()
