"""What a model with a vision tower needs beside token ids: pixels, and its images' positions."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from rollstream.common.model_files import placeholder_ids
from rollstream.common.vision import TOKEN_TYPES, Processor, moved, rotary_positions
from rollstream.learner.model.attention import ImageSpan
from rollstream.learner.packing import Ints, MicroBatch
from rollstream.schemas.errors import InputError


class Vision:
    def __init__(self, model: Any, decoder: nn.Module, processor: Processor, trains: bool) -> None:
        """All that is not the language model counts as the tower, so the projector does too."""
        self._model, self._processor = model, processor
        self.image_token: int = model.config.image_token_id
        self.never_sampled = placeholder_ids(model.config.to_dict())
        self.looks_ahead = False
        """Whether an image's tokens also attend to its later ones, as in Gemma 3."""
        accepted = inspect.signature(model.base_model.forward).parameters
        self._types = [name for name in TOKEN_TYPES if name in accepted]
        of_text = {*decoder.parameters(), *model.get_output_embeddings().parameters()}
        tower = {name: each for name, each in model.named_parameters() if each not in of_text}
        for each in tower.values():
            each.requires_grad_(trains)
        self._trained = list(tower) if trains else []
        outside = set(model.modules()) - set(decoder.modules()) if trains else ()
        self.trained_layers = [m for m in outside if isinstance(m, GradientCheckpointingLayer)]

    def hidden_states(self, micro: MicroBatch, inputs: dict[str, Any]) -> Tensor:
        """Gets the hidden states from the model's own forward pass, which merges in the images."""
        token_ids, pixels = inputs["input_ids"], self._pixels(micro)
        if layout := inputs.get("packed_layout"):
            layout.images = self._spans(micro)
            positions = self._positions(micro, pixels)
            if positions is not None:
                pixels["position_ids"] = positions
        else:
            # One sequence on its own finds its positions and its mask from these.
            inputs = inputs | self.token_types(token_ids)
        dtype = self._model.get_input_embeddings().weight.dtype
        hidden = self._model.base_model(**inputs | moved(pixels, token_ids.device, dtype))[0]
        if not self._trained:
            return hidden
        # Every rank must reduce the same gradients, also one that had no image.
        touched = [self._model.get_parameter(name).flatten()[0] for name in self._trained]
        return hidden + 0 * torch.stack(touched).sum()

    def token_types(self, token_ids: Tensor) -> dict[str, Tensor]:
        return dict.fromkeys(self._types, (token_ids == self.image_token).long())

    def _spans(self, micro: MicroBatch) -> list[ImageSpan] | None:
        """Where attention is not causal, or None for a model in which it always is."""
        if not self.looks_ahead:
            return None
        is_image = micro.token_ids == self.image_token
        # One span may end with an image, and the next begin with another.
        goes_on = is_image & np.roll(is_image, -1)
        goes_on[np.cumsum(micro.spans) - 1] = False
        starts = np.flatnonzero(is_image & ~np.roll(goes_on, 1))
        ends = np.flatnonzero(is_image & ~goes_on) + 1
        sequences = np.cumsum(micro.spans).searchsorted(starts, side="right")
        first_keys = np.cumsum([0, *micro.lengths])[sequences]
        last_keys = first_keys + micro.position_ids[ends - 1] + 1
        found = zip(starts, ends, first_keys, last_keys, strict=True)
        return [ImageSpan(slice(a, b), slice(first, last)) for a, b, first, last in found]

    def _pixels(self, micro: MicroBatch) -> dict[str, Any]:
        if not micro.media:
            return {}
        inputs, token_ids = self._processor.read([each.data for each in micro.media])
        ours = token_ids.count(self.image_token)
        theirs = np.count_nonzero(micro.token_ids == self.image_token)
        if ours != theirs:
            raise InputError(
                f"The model's processor gives {ours} tokens for images that a server gave "
                f"{theirs}. Start the servers without --mm-processor-kwargs, bound images with "
                "model.max_image_pixels, and resume with --refresh."
            )
        return inputs

    def _positions(self, micro: MicroBatch, pixels: dict[str, Any]) -> Tensor | None:
        """[4, 1, T]: each token's place in its sequence, and then in time, height and width."""
        grids = pixels.get("image_grid_thw")
        if grids is None:
            return None
        offsets = [each.offset for each in micro.media]
        wholes: list[Ints] = np.split(micro.gather, np.cumsum(micro.lengths[:-1]))
        parts = []
        for whole, span in zip(wholes, micro.spans, strict=True):
            own = grids[torch.from_numpy(np.isin(offsets, whole))]
            positions = rotary_positions(self._model, micro.token_ids[whole].tolist(), own)
            if positions is None:
                return None
            parts.append(positions[:, -span:])
        in_sequence = torch.from_numpy(micro.position_ids).long()
        return torch.cat([in_sequence[None], torch.cat(parts, 1)])[:, None]
