"""A two-layer Llama with twelve tokens, and a task that it learns in seconds."""

import json
import random

PAD, EOS = 0, 1
WORDS = {"<pad>": PAD, "<eos>": EOS} | {str(digit): digit + 2 for digit in range(10)}


def write_tiny_model(folder, seed=0, **overrides):
    """Its head size is 32, the smallest that vLLM's CPU build runs."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    shape = dict(
        vocab_size=len(WORDS),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=1024,
        bos_token_id=None,
        eos_token_id=EOS,
        pad_token_id=PAD,
        tie_word_embeddings=False,
    )
    torch.manual_seed(seed)
    LlamaForCausalLM(LlamaConfig(**shape | overrides)).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel(WORDS, unk_token="<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", pad_token="<pad>"
    ).save_pretrained(folder)
    return folder


def write_copy_task(path, rows, seed=0):
    """Prompts of three digits, whose answer is the first."""
    generator = random.Random(seed)
    with open(path, "w") as file:
        for _ in range(rows):
            digits = [str(generator.randrange(10)) for _ in range(3)]
            print(json.dumps({"prompt": " ".join(digits), "answer": digits[0]}), file=file)
    return path
