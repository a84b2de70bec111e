"""Writes an untrained model that knows ten digits, and prompts whose answer is the first digit."""

import json
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

FOLDER = Path(__file__).parent / "prepared"
WORDS = ["<pad>", "<eos>", *"0123456789"]


def write_model(folder: Path) -> None:
    shape = LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=None,
        eos_token_id=WORDS.index("<eos>"),
    )
    torch.manual_seed(0)
    LlamaForCausalLM(shape).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)


if __name__ == "__main__":
    write_model(FOLDER / "model")
    generator = random.Random(0)
    with (FOLDER / "train.jsonl").open("w") as rows:
        for _ in range(2000):
            digits = generator.choices("0123456789", k=3)
            print(json.dumps({"prompt": " ".join(digits), "answer": digits[0]}), file=rows)
