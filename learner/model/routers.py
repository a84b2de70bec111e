"""The routers of a mixture of experts: replay of the sampler's choices, their load, and balancing.

A token counts once for each sequence that it is in, so that no figure depends on packing.
Tokens with no recorded experts choose their own, and so does the reference model.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rollstream.common.model_files import routed_experts
from rollstream.learner.device import to_device
from rollstream.learner.model.policy import Policy
from rollstream.learner.packing import MicroBatch
from rollstream.learner.parallel.context import ContextPart
from rollstream.learner.parallel.world import World
from rollstream.schemas.config.learner import LearnerConfig
from rollstream.schemas.errors import InputError

Routed = tuple[Tensor, Tensor, Tensor]
"""From a router: its logits [T, experts], and the chosen experts' weights and ids [T, k]."""


class _Balancing(NamedTuple):
    """What a router needs for its part of the balancing loss."""

    uses: Tensor
    """[T]: the sequences that each token is in."""
    shares: Tensor
    """[experts]: the factor of each expert's probability."""
    gradient: Tensor
    """The loss's weight."""


@dataclass
class _Router:
    """Runs inside its layer's graph, which all layers share. So it reads only its own tensors."""

    forward: Callable[..., Routed]
    experts: int
    gives_probabilities: bool
    """In place of logits, as Gemma 4's does."""
    replayed: Tensor | None = None
    """[T, k]: the experts to use in the next pass, with rows of -1 where the router chooses."""
    balancing: _Balancing | None = None
    chosen: Tensor = field(init=False)
    """[T, k], in the last pass. A layer that runs again writes the same again."""
    loss: Tensor | None = None
    """Its part of the balancing loss, in that pass."""

    def route(self, *arguments: Any, **options: Any) -> Routed:
        if self.replayed is None:
            logits, weights, chosen = self.forward(*arguments, **options)
        else:
            with _Replay(self.replayed, self.experts):
                logits, weights, chosen = self.forward(*arguments, **options)
        self.chosen = chosen
        if self.balancing is not None and torch.is_grad_enabled():
            scores = logits.float() if self.gives_probabilities else logits.float().softmax(-1)
            loss = self.balancing.uses @ scores @ self.balancing.shares
            self.loss = loss.detach()
            weights = _WithLoss.apply(weights, loss, self.balancing.gradient)
        return logits, weights, chosen


class _Pass(NamedTuple):
    """What the routers need for a pass over this rank's T tokens of one micro-batch."""

    uses: Tensor
    """[T]: the sequences that each token is in."""
    recorded: Tensor | None
    """[routers, T, k]: the sampler's choices in rising order, with rows of -1 where unknown."""


class Routers:
    """Steers and measures a model's routers. For a dense model it does nothing.

    Only the methods that say so are collectives.
    """

    def __init__(self, policy: Policy, world: World) -> None:
        self._world, self._path = world, policy.pretrained.path
        self._replays, self.balance_coef = False, 0.0
        self._routers: list[_Router] = []
        self._layers: list[int] = []
        """Each router's place among all layers, which is how the sampler counts."""
        self._now: _Pass | None = None
        self._load_shares: Tensor | None = None
        self._gradient = 0.0
        model, found = policy.model, routed_experts(policy.model)
        modules = {layer: _router_beside(model, name) for layer, (name, _) in found.items()}
        width = model.config.get_text_config().hidden_size if found else 0
        trials = [_try_replay(each, width, world.device) for each in modules.values()]
        self._experts = self._chosen = 0
        if all(trials):
            for (layer, module), trial in zip(modules.items(), filter(None, trials), strict=True):
                self._experts, self._chosen = trial[0].shape[1], trial[2].shape[1]
                router = _Router(module.forward, self._experts, bool(trial[0].any()))
                module.forward = router.route
                self._routers.append(router)
                self._layers.append(layer)
        self._reset()

    def configure(self, settings: LearnerConfig) -> None:
        self._replays, self.balance_coef = settings.replay_routing, settings.balance_coef
        for key in ("replay_routing", "balance_coef"):
            if getattr(settings, key) and not self._routers:
                raise InputError(
                    f"learner.{key} is set, and {self._path} has no experts that a router chooses "
                    "by their top scores. Remove the key."
                )

    def follow(self, micro: MicroBatch | None) -> None:
        """Sets the routers up for the passes over this micro-batch. None leaves them alone."""
        self._now = None
        for router in self._routers:
            router.replayed = router.balancing = router.loss = None
        if micro is None or not self._routers:
            return
        self._now = uses, recorded = self._pass_of(micro)
        gradient = uses.new_full((), self._gradient)
        for i, router in enumerate(self._routers):
            # Copies, because a compiled layer is specialised on a view's offset.
            if self._replays and recorded is not None:
                router.replayed = recorded[i].clone()
            if self._load_shares is not None:
                router.balancing = _Balancing(uses, self._load_shares[i].clone(), gradient)

    def load(self) -> Tensor:
        """[routers, experts]: this rank's tokens for each expert, in the last pass."""
        assert self._now
        chosen = self._last_choices().flatten(1)
        uses = self._now.uses.repeat_interleave(self._chosen).expand_as(chosen)
        return uses.new_zeros(len(chosen), self._experts).scatter_add_(1, chosen, uses).double()

    def balance(self, load: Tensor, scale: float) -> None:
        """A collective. Passes then add the gradient of `scale` times the balancing loss.

        That is the mean over the layers of E * sum_i f_i * P_i, with f_i expert i's share of the
        update's choices and P_i its mean probability. `load` is this rank's, for the whole update.
        """
        load = self._world.gather(load).sum(0)
        choices = load.sum(1, keepdim=True)
        tokens = choices / self._chosen
        shares = self._experts * load / (choices * tokens * len(self._routers))
        self._load_shares = shares.float().to(self._world.device)
        self._gradient = scale * self.balance_coef
        self._updates += 1

    def count(self) -> None:
        """Adds the last pass to the metrics."""
        if not self._now:
            return
        uses, recorded = self._now
        self._sums[:-3] += self.load().flatten()
        if recorded is not None:
            known = recorded[..., 0] >= 0
            differs = known & (self._last_choices().sort().values != recorded).any(2)
            self._sums[-3:-1] += torch.stack([known.all(0), differs.any(0)]).float() @ uses
        losses = [router.loss for router in self._routers if router.loss is not None]
        if losses:
            self._sums[-1:] += torch.stack(losses).sum()

    def metrics(self) -> dict[str, float]:
        """The routers' metrics over the passes counted since the last call. A collective."""
        if not self._routers:
            return {}
        sums, updates = self._world.gather(self._sums).sum(0), self._updates
        self._reset()
        load, (known, differing, balance) = sums[:-3].view(-1, self._experts), sums[-3:].tolist()
        tokens = float(load[0].sum()) / self._chosen
        if not tokens:
            return {}
        relative = load / load.mean(1, keepdim=True)
        metrics = {
            "expert_load_max": float(relative.max()),
            "expert_load_spread": float(relative.std(1, correction=0).mean()),
            "idle_expert_share": float((load == 0).double().mean()),
        }
        if known or self._replays:
            metrics["routing_known_share"] = known / tokens
            metrics["routing_mismatch"] = differing / max(known, 1)
        return metrics | ({"balance_loss": balance / updates} if updates else {})

    def _pass_of(self, micro: MicroBatch) -> _Pass:
        device, uses, recorded = self._world.device, micro.uses(), micro.routing
        if recorded is not None:
            self._check(*recorded.shape[1:])
            recorded = recorded[:, self._layers]
        elif self._replays:
            # So that a micro-batch with no record runs the same graphs as the others.
            recorded = np.full((len(uses), len(self._layers), self._chosen), -1, np.int16)
        if ranks := self._world.mesh.context:
            part = ContextPart(ranks, len(uses))
            uses, recorded = part.own(uses), None if recorded is None else part.own(recorded, -1)
        if recorded is None:
            return _Pass(to_device(uses, device).float(), None)
        ids = to_device(np.ascontiguousarray(recorded.swapaxes(0, 1)), device).sort().values.long()
        # -1 is no record. An id twice, or one of no expert, is nothing that a router chose.
        known = (ids.diff() > 0).all(2) & (ids[..., 0] >= 0) & (ids[..., -1] < self._experts)
        return _Pass(to_device(uses, device).float(), ids.masked_fill_(~known[..., None], -1))

    def _last_choices(self) -> Tensor:
        return torch.stack([router.chosen for router in self._routers])

    def _check(self, layers: int, chosen: int) -> None:
        if layers <= self._layers[-1] or chosen != self._chosen:
            raise InputError(
                f"A server reported {chosen} experts a token in {layers} layers, which does not "
                f"suit {self._path}. All servers must serve that model."
            )

    def _reset(self) -> None:
        size = len(self._routers) * self._experts + 3
        self._sums = torch.zeros(size, dtype=torch.float64, device=self._world.device)
        self._updates, self._load_shares, self._now = 0, None, None


class _Replay(TorchFunctionMode):
    """Makes a router's `topk` over its experts pick the recorded ones.

    The router's own code then gives them their weights, whichever way its family does that, and
    the gradient reaches the router through those.
    """

    def __init__(self, recorded: Tensor, experts: int) -> None:
        super().__init__()
        self._recorded, self._experts = recorded, experts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return result
        # Some routers first pick among groups of experts.
        if args[0].shape[-1] != self._experts or result.indices.shape != self._recorded.shape:
            return result
        chosen = torch.where(self._recorded >= 0, self._recorded, result.indices)
        return torch.return_types.topk((args[0].gather(-1, chosen), chosen))


class _WithLoss(torch.autograd.Function):
    """Passes a tensor on. The backward pass that reaches it also gives `loss` its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, loss: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        return upstream, ctx.saved_tensors[0], None


def _router_beside(model: nn.Module, experts: str) -> Any:
    block = model.get_submodule(experts.rpartition(".")[0])
    return getattr(block, "router", None) or getattr(block, "gate", None)


@torch.no_grad()
def _try_replay(router: Any, width: int, device: torch.device) -> Routed | None:
    """What the router returns with weights of 0, if `_Replay` can steer it."""
    # A router of another kind can fail anywhere in its own code.
    try:
        zeros = {name: torch.zeros(p.shape, device=device) for name, p in router.named_parameters()}
        hidden = torch.ones(2, width, device=device)
        logits, weights, chosen = torch.func.functional_call(router, zeros, hidden)
        experts = logits.shape[1]
        others = (chosen + 1) % experts
        with _Replay(others, experts):
            replayed = torch.func.functional_call(router, zeros, hidden)[2]
    except Exception:
        return None
    return (logits, weights, chosen) if replayed.equal(others) else None
